"""How soon input past each limit is turned down, in a process whose memory is capped. Linux only."""

import gzip
import resource
import struct
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl
import psutil
import pyarrow as pa

from dpclip import DPConfig, UserError
from dpclip.data.splits import read_splits
from dpclip.utils.tables import table

HEADROOM = 256 << 20  # of address space, beyond what the imports have mapped
MEBIBYTE, MEBIBYTES = 1 << 20, 1024  # each input is 1 GiB once expanded


def fill(file: Any, byte: bytes) -> None:
    for _ in range(MEBIBYTES):
        file.write(byte * MEBIBYTE)


def many_pixels(path: Path) -> None:
    side, packer = 32_768, zlib.compressobj(1)
    data = b"".join(packer.compress(bytes(1 + side)) for _ in range(side)) + packer.flush()
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0), b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.mkdir()
    (path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def long_cell(path: Path) -> None:
    with path.open("wb") as file:
        file.write(b"image,caption\na.png," if path.suffix == ".csv" else b'{"image": "a.png", "caption": "')
        fill(file, b"x")


def json_array(start: bytes, byte: bytes, path: Path) -> None:
    with path.open("wb") as file:
        file.write(start)
        fill(file, byte)


def swollen_table(path: Path) -> None:
    with gzip.open(path, "wb", 4) as file:
        fill(file, b"\n")


def swollen_workbook(path: Path) -> None:
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("xl/sharedStrings.xml", "w") as file:
        fill(file, b" ")


def swollen_shard(path: Path) -> None:
    member = tarfile.TarInfo("a.png")
    member.size = MEBIBYTES * MEBIBYTE
    with gzip.open(path, "wb", 4) as file:
        file.write(member.tobuf())
        fill(file, b"\0")


INPUTS: dict[str, Callable[[Path], None]] = {
    "pixels": many_pixels,
    "cell.csv": long_cell,
    "cell.jsonl": long_cell,
    "cell.json": partial(json_array, b'[{"image": "a.png", "caption": "', b"x"),
    "nested.json": partial(json_array, b'{"train": [{"caption": ', b"["),
    "swollen.csv.gz": swollen_table,
    "swollen.json.gz": swollen_table,
    "swollen.xlsx": swollen_workbook,
    "swollen.tar.gz": swollen_shard,
}


def refusal(path: Path) -> list[str]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + HEADROOM, before[1]))
    started = time.perf_counter()
    try:
        read_splits(DPConfig(), path, None, None)
    except UserError as error:
        return [path.name, f"{time.perf_counter() - started:.3f}", str(error).replace(f"{path.parent}/", "")]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    raise SystemExit(f"{path.name} was accepted.")


def main() -> None:
    pa.array([0])  # Arrow's allocator reserves address space on its first use
    results = []
    for name, write in INPUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, name))
            results.append(refusal(Path(folder, name)))
    print(table(["input", "seconds", "message"], results))


if __name__ == "__main__":
    main()
