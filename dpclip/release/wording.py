"""The phrases that the card and the terminal share."""

from collections.abc import Mapping
from typing import Any

from dpclip.release.claims import EXACT_COUNT, NO_GUARANTEE, literal

FORMAT_1_GAPS = (
    f"The {EXACT_COUNT}, so whoever knows all of the other units can tell whether one more was in the data.",
    "If it trained in bf16, which is the default on a GPU, rounding let one unit change the other units' terms, and "
    "the true ε may be far higher. No record says which precision a run had.",
    "One unit could change how the others were read, as by a folder's name or a stray quote in a table.",
)
DISJOINT = "That rests on the publisher's unchecked word (`--disjoint-units`) that its runs had disjoint units."
_IMAGE_KEYS = {
    None: "",
    "bytes": ", known by its COCO id or else by its exact bytes",
    "path": ", known by its COCO id, else by its path, else by its exact bytes",
}


def unit_of(unit_column: str | None, image_key: str | None = None) -> str:
    if unit_column is None:
        return f"one image with all of its captions{_IMAGE_KEYS[image_key]}"
    return f"all rows that share one value of {literal(unit_column)}"


def guarantee(privacy: Mapping[str, Any]) -> str:
    if not privacy["private"]:
        return f"This model has {NO_GUARANTEE}."
    column = privacy.get("unit_column")
    units = "images" if column is None else f"values of {literal(column)}"
    roughly = "" if privacy.get("count", {"kind": "exact"})["kind"] == "exact" else "roughly "
    made = "built from" if privacy.get("method") == "prototypes" else "tuned on"
    beside = ["every run that may have seen them"] * ("runs" in privacy)
    beside += ["all that their account ever pays for"] * any(
        run.get("account") for run in privacy.get("runs", [privacy])
    )
    units += ", or more," * ("runs" in privacy)
    return (
        f"This model is (ε = {privacy['epsilon']}, δ = {privacy['delta']})-differentially private "
        f"for each of the {roughly}{privacy['units']} {units} that it was {made}"
        + (" and those held out to score it" if privacy.get("held_out_events") else "")
        + (f", counting {' and '.join(beside)}." if beside else ".")
        + (f" {DISJOINT}" if any(run.get("disjoint") for run in privacy.get("runs", [])[1:]) else "")
    )
