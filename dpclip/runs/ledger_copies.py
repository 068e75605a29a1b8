"""The ledger as it stood when another file of the run was written. An older ledger cannot then hide a release."""

import json
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from dpclip.privacy.events import Event, event_from_json
from dpclip.privacy.ledger import Ledger

KEY = "receipt"  # in a log's line, and in a safetensors file's metadata


def of_ledger(ledger: Path, run_id: str) -> str:
    events = json.dumps([event.to_json() for event in Ledger(ledger, resume=True).events])
    return f"{_seal(events, run_id)} {events}"


def events_in(receipt: str, run_id: str) -> list[Event]:
    """None if it is damaged or another run's: budget must not go to what was never released."""
    seal, _, events = receipt.partition(" ")
    with suppress(ValueError):
        if seal == _seal(events, run_id):
            return list(map(event_from_json, json.loads(events)))
    return []


def _seal(events: str, run_id: str) -> str:
    return xxh3_64_hexdigest(f"{run_id} {events}".encode())
