"""The model card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

_LIMITS = """\
The guarantee is for adding or removing one {unit} with all of its captions. Whoever ran the training is
trusted, and the number of {unit}s is public. `privacy.json` lists the events that ε is computed from.

It does not cover:

- the base model's own training data, or any earlier tuning of it;
- other runs on the same data, such as a search for settings;
- a person with several images, or copies of an image under different keys: each is a separate unit;
- attacks on floating-point rounding.
"""


def guarantee(privacy: Mapping[str, Any]) -> str:
    if not privacy["private"]:
        return "This model has NO privacy guarantee."
    return (
        f"This model is (ε = {privacy['epsilon']}, δ = {privacy['delta']})-differentially private "
        f"for each of the {privacy['units']} {privacy['unit']}s that it was tuned on."
    )


def write_card(path: Path, privacy: Mapping[str, Any], public_scores: str | None, *, lower_case: bool) -> None:
    metadata = ModelCardData(
        base_model=privacy["base_model"],
        library_name="transformers",
        pipeline_tag="zero-shot-image-classification",
        tags=["dpclip", "differential-privacy"] if privacy["private"] else ["dpclip"],
    )
    usage = 'Load it with `AutoModel` and `AutoProcessor`, and pass `padding="max_length"` for text.'
    if lower_case:
        usage += " Lower-case all text first: training did, and this tokenizer does not."
    sections = [f"---\n{metadata.to_yaml()}\n---", f"**{guarantee(privacy)}**"]
    if privacy["private"]:
        sections.append(_LIMITS.format(unit=privacy["unit"]).rstrip())
    sections += ["## Use", usage]
    if public_scores:
        sections += ["## Scores", "On data that the publisher declared public.", public_scores]
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
