"""Progress bars, which become an occasional line where the output is no terminal."""

import sys
from collections.abc import Callable
from typing import IO, Any

from tqdm import tqdm
from tqdm.auto import tqdm as auto_tqdm

_SECONDS_A_LINE = 30
_LINE = "{desc}: {percentage:.0f}%, {elapsed} done, {remaining} left{postfix}"
_LINE_WITH_NO_TOTAL = "{desc}: {n:,} so far, {elapsed} done{postfix}"


class _Lines(tqdm):
    @staticmethod
    def status_printer(file: IO[str]) -> Callable[[str], None]:
        return lambda line: print(line, file=file, flush=True)

    @property
    def format_dict(self) -> dict[str, Any]:
        return super().format_dict | {"bar_format": _LINE_WITH_NO_TOTAL if self.total is None else _LINE}

    def moveto(self, lines: int) -> None:
        pass

    def close(self) -> None:
        self.leave = True  # or it would wipe its line with blanks
        super().close()


def bar(*arguments: Any, **options: Any) -> Any:
    """Return a bar, given tqdm's arguments. In a log, one with `leave=False` prints only if its work is slow."""
    if "ipykernel" in sys.modules or sys.stderr.isatty():
        return auto_tqdm(*arguments, **options)
    sparse = {"mininterval": _SECONDS_A_LINE, "maxinterval": 10 * _SECONDS_A_LINE}
    sparse["delay"] = 0 if options.get("leave", True) else _SECONDS_A_LINE
    return _Lines(*arguments, **options | sparse)
