"""Which towers a run changed, and so whether an index of embeddings must be made again.

That is read off the released weights and the base model's, never off the settings or the data. A tower includes its
projection and preprocessing. The logits' scale and bias are in no embedding.
"""

from collections.abc import Mapping, Sequence

from dpclip.release.record import Record, runs_of

# Of a run, so that they go with the weights: whether each tower changed, and the fingerprints of those that did not.
CHANGED, KEPT = "towers_changed", "kept_fingerprints"
SINCE_FIRST = "towers_changed_since_first_base"  # of a release of several runs; None where an older run does not tell
OFFER = "--freeze image keeps an image index valid"
_SENTENCES = {
    True: "the {0} tower changed, so embed all {0}s again",
    False: "the {0} tower is unchanged, so an index of {0} embeddings stays valid",
    None: "an earlier run did not record whether the {0} tower changed",
}


def stated(statement: Record, sides: Sequence[str], kept: Mapping[str, str]) -> Record:
    """Return `statement`, whose last run left the towers in `kept`, which has their fingerprints, as they were."""
    own = {CHANGED: {side: side not in kept for side in sides}, KEPT: dict(kept)}
    *earlier, last = runs_of(statement)
    if not earlier:
        return statement | own
    runs = [*earlier, last | own]
    return statement | own | {"runs": runs, SINCE_FIRST: {side: _changed_in_any(runs, side) for side in sides}}


def _changed_in_any(runs: Sequence[Record], side: str) -> bool | None:
    """The fingerprints also show a change that was made between two runs."""
    kept = [run[KEPT].get(side) for run in runs if isinstance(run.get(KEPT), dict)]
    if any(own is None or own != kept[-1] for own in kept):
        return True
    return False if len(kept) == len(runs) else None


def describe(statement: Record) -> list[str]:
    """Return a sentence for each model that the release is compared with. An older release has none."""
    bases = {CHANGED: "the model that this run started from", SINCE_FIRST: "the base of the first run"}
    return [
        f"Against {base}: {'; '.join(_SENTENCES[changed].format(side) for side, changed in statement[field].items())}."
        for field, base in bases.items()
        if field in statement
    ]
