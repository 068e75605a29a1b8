"""What a release's guarantee does not cover, for its card and for the review page."""

from collections.abc import Iterator
from typing import NamedTuple

from dpclip.privacy.composition import left_out
from dpclip.release import record
from dpclip.release.record import Record, literal

_LABEL_SOURCES = {
    "--labels": "a list that the publisher declared public",
    "ClassLabel": "the source's own `ClassLabel` or list, which may have been made from private folder names or rows",
}


class Gap(NamedTuple):
    """One thing that is not covered."""

    card: str  # an item of a Markdown list
    plain: str  # text for a reader who knows no machine learning. Its first sentence is a heading.


def gaps(privacy: Record) -> Iterator[Gap]:
    """Yield all that the guarantee in this `privacy.json` does not cover."""
    runs = record.runs_of(privacy)
    if early := record.format_1_runs(runs):
        which = f"run {' and '.join(map(str, early))} below" if len(runs) > 1 else "this run"
        yield Gap(
            "\n  - ".join([f"**The faults of dpclip 0.1**, which made or began {which}.", *record.FORMAT_1_GAPS]),
            "The faults of dpclip 0.1. It did some or all of the training. It published the exact size of the data, "
            "which can give away that one record is in it. Its rounding and its way of reading files may make the "
            "true ε far higher.",
        )
    yield Gap(
        "**The base model's own training data**, and any tuning of it outside dpclip.",
        "What the starting model already knew. That includes any training outside dpclip.",
    )
    if apart := [place + 1 for place in left_out(record.parse_runs(runs))]:
        items = (f"**The data of run {n}** below, which has no guarantee for this kind of unit." for n in apart)
        yield Gap(
            "\n- ".join(items),
            f"The data of {len(apart)} of the earlier training runs. It has no guarantee for this kind of record.",
        )
    yield from _other_releases(privacy)
    yield _split_people(privacy.get("unit_column"))
    yield from _declared_public(privacy)
    if any("selective_release" in run for run in runs):
        yield Gap(
            "**Any trace of the rejected batches**, such as the run's duration. Selective release pays for accepted "
            "steps only, so\n  this ε holds only while their timings stay unpublished. dpclip records no rejection.",
            "How long the training took. With the method used here, that and the time when it ended must stay secret.",
        )
    yield Gap(
        "**Floating-point effects.** The proof is for real numbers.",
        "Rounding in the computer. The proof assumes exact arithmetic.",
    )
    yield Gap(
        "**The settings**, which are public, and whatever is true of the data as a whole.",
        "The settings, and patterns in the data as a whole. What is true of a group may be learnt, and then guessed "
        "of any member.",
    )


def _other_releases(privacy: Record) -> Iterator[Gap]:
    if "account" not in privacy:
        yield Gap(
            "**Other runs on the same data.** Trying several settings on private data, or choosing a model by exact "
            "scores on it,\n  costs privacy that this ε does not show. So do noisy scores that were released apart "
            "from a run.",
            "Other uses of the same data. Each further model or score, and picking the best of several tries, adds "
            "to the risk.",
        )
        return
    yield Gap(
        "**Whatever the account did not pay for**, such as a run outside it, or a choice that was made by exact "
        "scores.",
        "Uses of the data outside its account. Picking a model by its exact scores is one.",
    )


def _split_people(column: str | None) -> Gap:
    if column is None:
        return Gap(
            "**A person with several images, or copies of an image under different keys.** The unit is the key as "
            "spelled, so\n  each is a separate unit. A copy that was resized or saved again has other bytes.",
            "A person who is in several images. Each image, and each copy that was resized or saved again, is "
            "protected only by itself.",
        )
    return Gap(
        f"**One person, or copies of one image, under different keys** in {literal(column)}. The unit is\n  the key "
        "as spelled, so each key is a separate unit.",
        "One person, or one image, under several identifiers. Each spelling counts as someone else.",
    )


def _declared_public(privacy: Record) -> Iterator[Gap]:
    runs = record.runs_of(privacy)
    if any(run.get("negatives") == "public" for run in runs):
        yield Gap(
            "**The pairs that served as negatives**, which the publisher declared public.",
            "Further images and texts that were used for contrast. They were declared public.",
        )
    if (scores := privacy.get("scores")) and not scores.get("noisy"):
        yield Gap(
            "**The data of the exact scores**, which the publisher declared public.",
            "The test data. It was declared public, and its scores are published with no noise.",
        )
    sources = dict.fromkeys(str(run["class_names_from"]) for run in runs if "class_names_from" in run)
    for source in sources:
        card = f"**The label set.** It came from {_LABEL_SOURCES.get(source, literal(source))}.\n"
        card += "  It is published unprotected: the model may reveal which class names there are."
        if privacy["method"] == "prototypes" and source == [*sources][-1]:
            own = "weights" if privacy.get("variant") == "probe" else "prototypes"
            card += f"\n  Each class has {own}, whether or not any unit is in it."
        origin = "They were declared public" if source == "--labels" else "They may have been taken from private data"
        yield Gap(card, f"The names of the categories. {origin}, and the model may reveal them.")
    if privacy["method"] == "prototypes" and privacy.get("variant") == "public":
        yield Gap(
            "**The candidate images**, which the publisher declared public. The prototypes are the embeddings of some "
            "of them.",
            "The example images that stand for the categories. They were declared public.",
        )
