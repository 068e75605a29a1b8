"""Time and memory to index a large table: from its file to units that can be drawn. Each form gets a new process."""

import argparse
import csv
import gzip
import io
import json
import multiprocessing
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from PIL import Image

from dpclip import DPConfig
from dpclip.data.splits import read_splits
from dpclip.data.units import Units
from dpclip.utils.tables import table

HEADER = ("image", "caption", "patient")
FORMS = (
    *("csv", "jsonl", "parquet", "xlsx", "inline.xlsx", "csv.gz", "headless.csv", "split.csv", "lists.csv"),
    *("numbered.csv", "ids.csv", "cp1251.csv", "pattern.csv", "array.json", "by-split.json", "chat.json"),
)
FLAGS: dict[str, dict[str, Any]] = {
    "headless.csv": {"columns": HEADER},
    "ids.csv": {"image_column": "id", "image_root": "ids"},
    "cp1251.csv": {"encoding": "cp1251"},
    "pattern.csv": {"unit_column": None, "unit_pattern": r"(\d+)\d\.png"},
}
CELLS: dict[str, Callable[[int, str, str], dict[str, Any]]] = {  # of a row, in place of its image and caption
    "split.csv": lambda row, image, text: {"image": image, "caption": text, "split": "train" if row % 999 else "val"},
    "lists.csv": lambda row, image, text: {"image": image, "caption": json.dumps([text[:30], text[30:]])},
    "numbered.csv": lambda row, image, text: {"image": image, "caption_1": text[:30], "caption_2": text[30:]},
    "ids.csv": lambda row, image, text: {"id": Path(image).stem, "caption": text},
    "cp1251.csv": lambda row, image, text: {"image": image, "caption": text.replace("chest", "грудь")},
    "chat.json": lambda row, image, text: {
        "image": image,
        "conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": text}],
    },
}
ROWS_A_PERSON = 4
ROWS_PROBED = 64  # indexing opens this many images, evenly spread


def rows(count: int) -> Iterator[tuple[str, str, str]]:
    """Every path and caption is distinct, and every caption needs quotes in a CSV file."""
    for row in range(count):
        caption = f"Frontal view {row} of the chest, with no sign of effusion or pneumothorax"
        yield f"scans/{row // 1000:04d}/{row:07d}.png", caption, f"P{row // ROWS_A_PERSON:07d}"


def write_workbook(path: Path, lines: Iterable[tuple[str, str, str]], inline: bool) -> None:
    """Excel keeps text in a table of shared strings, and openpyxl in each cell. Writing with openpyxl takes minutes."""
    import openpyxl
    from openpyxl.xml.constants import ARC_CONTENT_TYPES, ARC_SHARED_STRINGS, SHARED_STRINGS, SHEET_MAIN_NS

    sheet, blank = "xl/worksheets/sheet1.xml", io.BytesIO()
    strings: dict[str, int] = {}
    openpyxl.Workbook().save(blank)

    def cell(name: str, text: str) -> str:
        if inline:
            return f'<c r="{name}" t="inlineStr"><is><t>{escape(text)}</t></is></c>'
        return f'<c r="{name}" t="s"><v>{strings.setdefault(text, len(strings))}</v></c>'

    with zipfile.ZipFile(blank) as parts, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in set(parts.namelist()) - {sheet, ARC_CONTENT_TYPES}:
            archive.writestr(name, parts.read(name))
        listed = f'<Override PartName="/{ARC_SHARED_STRINGS}" ContentType="{SHARED_STRINGS}"/></Types>'
        archive.writestr(ARC_CONTENT_TYPES, parts.read(ARC_CONTENT_TYPES).decode().replace("</Types>", listed))
        with io.TextIOWrapper(archive.open(sheet, "w"), "utf-8") as file:
            file.write(f'<worksheet xmlns="{SHEET_MAIN_NS}"><sheetData>')
            for number, texts in enumerate(lines, 1):
                cells = "".join(cell(f"{column}{number}", text) for column, text in zip("ABC", texts, strict=True))
                file.write(f'<row r="{number}" spans="1:3">{cells}</row>')
            file.write("</sheetData></worksheet>")
        with io.TextIOWrapper(archive.open(ARC_SHARED_STRINGS, "w"), "utf-8") as file:
            file.write(f'<sst xmlns="{SHEET_MAIN_NS}">')
            file.writelines(f"<si><t>{escape(text)}</t></si>" for text in strings)
            file.write("</sst>")


def write_table(path: Path, count: int) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    if not (path.parent / "ids").exists():
        write_images(path.parent, count)
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(list(zip(*rows(count), strict=True)), names=HEADER), path)
    elif path.suffix == ".xlsx":
        write_workbook(path, chain([HEADER], rows(count)), inline=path.name.endswith(".inline.xlsx"))
    else:
        write_text(path, path.name.partition(".")[2], count)


def write_images(folder: Path, count: int) -> None:
    """Links to one file, for the rows that indexing opens. Without the held-out rows it would open others."""
    Image.new("RGB", (64, 64)).save(folder / "image.png")
    kept = [row for row in range(count) if row % 999]
    probed = {
        row for own in (range(count), kept, range(0, count, 999)) for row in own[:: max(1, len(own) // ROWS_PROBED)]
    }
    paths = [path for row, (path, _, _) in enumerate(rows(count)) if row in probed]
    for name in (*paths, *(f"ids/{Path(path).name}" for path in paths)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(folder / "image.png", folder / name)


def write_text(path: Path, form: str, count: int) -> None:
    cells = CELLS.get(form, lambda row, image, text: {"image": image, "caption": text})
    records = (cells(row, image, text) | {"patient": key} for row, (image, text, key) in enumerate(rows(count)))
    encoding = FLAGS.get(form, {}).get("encoding", "utf-8")
    with (
        gzip.open(path, "wt", 1, newline="")
        if form.endswith(".gz")
        else path.open("w", 1 << 20, encoding, newline="") as file
    ):
        if "csv" in form:
            first = next(records)
            csv.writer(file).writerows(
                chain([first] * (form != "headless.csv"), map(dict.values, chain([first], records)))
            )
        elif form == "jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            start, end = ('{"train": [', "]}") if form == "by-split.json" else "[]"
            file.writelines(chain([start, json.dumps(next(records))], (f", {json.dumps(x)}" for x in records), [end]))


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak too
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def index(path: Path, unit_column: str | None) -> list[str]:
    os.chdir(path.parent)
    flags: dict[str, Any] = {"unit_column": unit_column} | FLAGS.get(path.name.partition(".")[2], {})
    config, imports = DPConfig(**flags), peak_megabytes()
    wall, cpu = time.perf_counter(), time.process_time()
    units = Units(read_splits(config, path, None, None)[0], config)
    seconds = (f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}")
    return [path.name.partition(".")[2], f"{len(units):,}", *seconds, f"{peak_megabytes():.0f}", f"{imports:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--by-image", action="store_true", help="make each row a unit, with no --unit-column")
    arguments, results = parser.parse_args(), []
    multiprocessing.set_forkserver_preload(["__main__"])  # so that each new process has the imports already
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as processes,
    ):
        for form in arguments.forms:
            path = Path(folder, f"table.{form}")
            processes.submit(write_table, path, arguments.rows).result()
            results.append(processes.submit(index, path, None if arguments.by_image else "patient").result())
            path.unlink()
    lines = [[*line, f"{float(line[3]) / float(results[0][3]):.2f}"] for line in results]
    print(
        table(["form", "units", "wall s", "CPU s", "peak MB", "of which imports", "CPU time over the first's"], lines)
    )


if __name__ == "__main__":
    main()
