"""Whether the storage behind a table is still as it was. Each check looks at fixed files, never at a batch's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset

from dpclip.data.images.files import ImageFiles
from dpclip.data.readers.refusals import opened
from dpclip.errors import UserError

_FILES_WATCHED = 48
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


class WatchedImages:
    """A few image files, spread over the table, that could be read when it was opened."""

    def __init__(self, files: ImageFiles, paths: Sequence[str]) -> None:
        spread = {paths[place * (len(paths) - 1) // (_FILES_WATCHED - 1)] for place in range(_FILES_WATCHED) if paths}
        self._files = [file for file in map(files.find, sorted(spread)) if file and _is_readable(file)]
        self._counts = _count_by_folder(self._files)

    def require_readable(self) -> None:
        lost = [file for file in self._files if not _is_readable(file)]
        emptied = [folder for folder, count in _count_by_folder(lost).items() if count == self._counts[folder] > 1]
        if gone := emptied or [file.parent for file in lost if _state(file.parent) is None]:
            folder = max(gone, key=lambda folder: (self._counts[folder], len(folder.parts)))
            raise UserError(f"The images in {str(folder)!r} can no longer be read. Check that their drive is there.")
        if 2 * len(lost) > len(self._files):
            raise UserError(
                f"{len(lost)} of {len(self._files)} images tried can no longer be read, such as {str(lost[0])!r}. "
                "Check that their drive is there."
            )


class MappedFiles:
    """The files that a data set is mapped from. Touching a part that was cut off would kill the process."""

    def __init__(self, rows: Dataset) -> None:
        files = (Path(entry["filename"]) for entry in rows.cache_files)
        self._states = {file: state for file in files if (state := _state(file))}
        for file, (size, _) in self._states.items():
            with opened(file) as stream:  # Arrow takes a cut between two batches for the end
                stream.seek(max(0, size - len(_END_OF_STREAM)))
                if stream.read() != _END_OF_STREAM:
                    raise UserError(
                        f"{str(file)!r} ends early, so rows are missing. "
                        "Save or copy the data set again or, if this is a cache, delete its folder."
                    )

    def __bool__(self) -> bool:
        return bool(self._states)

    def require_unchanged(self) -> None:
        for file, state in self._states.items():
            if _state(file) != state:
                raise UserError(
                    f"{str(file)!r}, which holds the data's rows, was cut, replaced or removed while in use. "
                    "Check its drive, and keep other programs from changing it."
                )


def _count_by_folder(files: Sequence[Path]) -> Counter[Path]:
    return Counter(folder for file in files for folder in file.parents)


def _is_readable(file: Path) -> bool:
    try:
        with file.open("rb", buffering=0) as stream:
            return bool(stream.read(1))
    except OSError:
        return False


def _state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
