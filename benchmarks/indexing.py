"""Time and memory to index a large table: from its file to units that can be drawn. Each form gets a new process."""

import argparse
import csv
import io
import json
import multiprocessing
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from xml.sax.saxutils import escape

from PIL import Image

from dpclip.tables import table

HEADER = ("image", "caption", "patient")
FORMS = ("csv", "jsonl", "parquet", "xlsx", "inline.xlsx")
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

    for row, (name, _, _) in enumerate(rows(count)):
        if row % max(1, count // ROWS_PROBED) == 0:
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (64, 64)).save(path.parent / name)
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(list(zip(*rows(count), strict=True)), names=HEADER), path)
    elif path.suffix == ".xlsx":
        write_workbook(path, chain([HEADER], rows(count)), inline=path.name.endswith(".inline.xlsx"))
    else:
        with path.open("w", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([HEADER, *rows(count)])
            else:
                file.writelines(json.dumps(dict(zip(HEADER, cells, strict=True))) + "\n" for cells in rows(count))


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak too
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def index(path: Path, unit_column: str | None) -> list[str]:
    from dpclip import DPConfig
    from dpclip.data.splits import read_splits
    from dpclip.data.units import Units

    config, imports = DPConfig(unit_column=unit_column), peak_megabytes()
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
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        for form in arguments.forms:
            path = Path(folder, f"table.{form}")
            processes.submit(write_table, path, arguments.rows).result()
            results.append(processes.submit(index, path, None if arguments.by_image else "patient").result())
    print(table(["form", "units", "wall s", "CPU s", "peak MB", "of which imports"], results))


if __name__ == "__main__":
    main()
