"""Whether one release may take another's place: it is the same, a later checkpoint of its run, or a descendant.

A record does not name its run, so this goes by the plan, the published N and the hashes of the weights.
"""

from collections.abc import Sequence

from dpclip.privacy.composition import Run
from dpclip.privacy.events import shortfall
from dpclip.release.record import Record, runs_of

_FIXED_FIELDS = ("method", "unit_column", "units", "delta", "account_id")


def succeeds(new: Record, earlier: Record) -> bool:
    """For two `privacy.json`."""
    runs, step = runs_of(new), new.get("checkpoint_step")
    if includes(runs[:-1], earlier):
        return True
    if not includes(runs, earlier):
        return False
    if (reached := earlier.get("checkpoint_step")) is not None and (step is None or step > reached):
        return True
    return _weights(new) == _weights(earlier)


def includes(runs: Sequence[Record], release: Record) -> bool:
    """Whether `runs`, oldest first, begin with those of `release`, and so count all that it spent."""
    *ancestors, last = runs_of(release)
    if len(runs) <= len(ancestors) or list(runs[: len(ancestors)]) != ancestors:
        return False
    same = runs[len(ancestors)]
    before, after = Run.from_json(last), Run.from_json(same)
    # Only an unfinished run can have spent more since.
    has_more = release.get("checkpoint_step") is None and shortfall(before.events, after.events)
    is_alike = all(same.get(name) == last.get(name) for name in _FIXED_FIELDS)
    return is_alike and not (has_more or shortfall(after.events, before.events))


def _weights(release: Record) -> dict[str, str]:
    return {name: digest for name, digest in release["files"].items() if name.endswith(".safetensors")}
