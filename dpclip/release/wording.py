"""The phrases that the card and the terminal share."""

from collections.abc import Mapping
from typing import Any

from dpclip.release.claims import NO_GUARANTEE, literal


def unit_of(unit_column: str | None) -> str:
    if unit_column is None:
        return "one image with all of its captions"
    return f"all rows that share one value of {literal(unit_column)}"


def guarantee(privacy: Mapping[str, Any]) -> str:
    if not privacy["private"]:
        return f"This model has {NO_GUARANTEE}."
    column = privacy.get("unit_column")
    units = "images" if column is None else f"values of {literal(column)}"
    made = "built from" if privacy.get("method") == "prototypes" else "tuned on"
    return (
        f"This model is (ε = {privacy['epsilon']}, δ = {privacy['delta']})-differentially private "
        f"for each of the {privacy['units']} {units} that it was {made}"
        + (", counting every run that may have seen them." if "runs" in privacy else ".")
    )
