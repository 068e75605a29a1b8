"""The long passes of a start: showing their progress, and sharing them among threads."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from dpclip.utils import progress
from dpclip.utils.launchers import is_first_process

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = min(8, os.cpu_count() or 1)
_ITEMS_A_ROUND = 1024


def stage(items: Iterable[Item], name: str, total: int | None = None) -> Iterable[Item]:
    """Return `items`, under a bar that appears if they take long."""
    return progress.bar(items, desc=name, total=total, leave=False, delay=2, disable=not is_first_process())


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function` of each item, in order. A task has many items, since it costs as much as reading a file."""
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(items), _ITEMS_A_ROUND):
            some = items[start : start + _ITEMS_A_ROUND]
            size = 1 + len(some) // (4 * _THREADS)
            tasks = (map(function, some[first : first + size]) for first in range(0, len(some), size))
            yield from chain.from_iterable(threads.map(list, tasks))
