"""What a card must say to agree with its `privacy.json`, whatever its other words are.

Published cards are held to these rules, so they may never get stricter for a `format_version` that is in use.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from huggingface_hub import ModelCard

from dpclip.utils.errors import first_line

NO_GUARANTEE = "NO privacy guarantee"
EXACT_COUNT = "exact number of units was published"
METADATA_KEY = "differential_privacy"
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_PLAIN = " !\"#%'()*+,-./:;?@[]^_{}~"


def literal(text: object) -> str:
    """Anyone's text as a Markdown code span on one line. What could end it, or a table's cell, is escaped."""
    characters = (c if c.isalnum() or c in _PLAIN else f"\\u{ord(c):04x}" for c in str(text))
    return f"`{''.join(characters) or ' '}`"


def share(rate: float) -> str:
    return f"{100 * rate:.4g}%"


def metadata(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in ("private", "epsilon", "delta", "units")}


def disagreements(card_file: bytes, record: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Between a card and the record of a private model."""
    try:
        card = ModelCard(card_file.decode("utf-8-sig"), ignore_metadata_errors=True)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        yield f"it cannot be read ({first_line(error)})"
        return
    if card.data.get(METADATA_KEY) != metadata(record):
        yield f"its `{METADATA_KEY}` metadata is not {metadata(record)}"
    opening = card.text.strip().partition("\n")[0]
    for symbol, value in (("ε", record["epsilon"]), ("δ", record["delta"])):
        pattern = rf"{symbol}\s*[=≤]\s*({_NUMBER})"
        if wrong := [number for number in re.findall(pattern, card.text) if float(number) != value]:
            yield f"it says {symbol} = {wrong[0]}, not {value}"
        elif not re.search(pattern, opening):
            yield f"its first line does not state {symbol}"
    column = record.get("unit_column")
    if not _quotes(opening, [record["units"]]) or ("image" if column is None else literal(column)) not in opening:
        yield "its first line states another unit, or another number of units"
    lines = card.text.splitlines()
    for row in record["membership_test"]:
        rates = [share(row["false_positive_rate"]), share(row["true_positive_rate"])]
        if not any(_quotes(line, rates) for line in lines):
            yield f"it does not state a true-positive rate of {rates[1]} at {rates[0]} false positives"
    if record.get("account") and "account" not in opening:
        yield "its first line does not say that ε is the cap of an account"
    private = [run for run in runs if run["private"]]
    for event in (event for run in private for event in [*run["events"], *run.get("held_out_events", [])]):
        if not any(_quotes(line, [value for name, value in event.items() if name != "kind"]) for line in lines):
            yield f"it does not list the event {event}"
    counts = [run.get("count", {"kind": "exact"}) for run in private if record["format_version"] > 1]
    if {"kind": "exact"} in counts and EXACT_COUNT not in card.text:
        yield f"it does not say that the {EXACT_COUNT}"
    for count in counts:
        if "epsilon" in count and not any("count" in line and _quotes(line, [count["epsilon"]]) for line in lines):
            yield f"it does not list the count {count}"


def _quotes(line: str, figures: Sequence[object]) -> bool:
    return Counter(map(str, figures)) <= Counter(re.findall(rf"{_NUMBER}%?", line))
