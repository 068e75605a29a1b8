"""A copy of the ledger in each file that a run writes, so that an older ledger cannot hide a release."""

import json
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from dpclip.privacy.events import Event, event_from_json
from dpclip.privacy.ledger import Ledger

KEY = "receipt"  # its stored name, in a log's line and in a safetensors file's metadata


def of_ledger(ledger: Path, run_id: str) -> str:
    """Return the ledger's events as text, with a checksum that ties them to the run."""
    events = json.dumps([event.to_json() for event in Ledger(ledger, resume=True).events])
    return f"{_checksum(events, run_id)} {events}"


def events_in(copy: str, run_id: str) -> list[Event]:
    """Return a copy's events. One that is damaged or another run's has none, or budget would go to waste."""
    checksum, _, events = copy.partition(" ")
    with suppress(ValueError):
        if checksum == _checksum(events, run_id):
            return list(map(event_from_json, json.loads(events)))
    return []


def _checksum(events: str, run_id: str) -> str:
    return xxh3_64_hexdigest(f"{run_id} {events}".encode())
