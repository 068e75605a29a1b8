"""Reading `private/steps.jsonl`, which has a line of raw values for each step."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def logged_steps(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each step's values. After a crash, a line may be cut short and have the next one joined to it."""
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                if (log := json.loads(line[line.rindex('{"format_version"') :]))["format_version"] == FORMAT_VERSION:
                    yield log
