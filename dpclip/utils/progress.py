"""Progress bars, which become an occasional line where the output is no terminal."""

import sys
from collections.abc import Callable
from typing import IO, Any

from tqdm import tqdm
from tqdm.auto import tqdm as drawn

_SECONDS_A_LINE = 30
_LINE = "{desc}: {percentage:.0f}%, {elapsed} done, {remaining} left{postfix}"


class _Lines(tqdm):
    @staticmethod
    def status_printer(file: IO[str]) -> Callable[[str], None]:
        return lambda line: print(line, file=file, flush=True)

    def moveto(self, lines: int) -> None:
        pass

    def close(self) -> None:
        self.leave = True  # or it would wipe its line with blanks
        super().close()


def is_interactive() -> bool:
    """Whether a terminal or a notebook shows the bars."""
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def bar(*arguments: Any, **options: Any) -> Any:
    """Takes tqdm's arguments. A bar that would not `leave` a trace has no line unless its work takes a while."""
    if is_interactive():
        return drawn(*arguments, **options)
    sparse = {"mininterval": _SECONDS_A_LINE, "maxinterval": 10 * _SECONDS_A_LINE}
    sparse["delay"] = 0 if options.get("leave", True) else _SECONDS_A_LINE
    return _Lines(*arguments, **options | sparse | {"bar_format": _LINE})
