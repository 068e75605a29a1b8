"""Writing the same pairs in each form of source, and reading back what training would see."""

import csv
import io
import json
import tarfile
import zipfile
from dataclasses import dataclass

import openpyxl
from datasets import Dataset
from datasets import Image as ImageFeature
from openpyxl.xml.constants import ARC_CONTENT_TYPES, ARC_SHARED_STRINGS, SHARED_STRINGS, SHEET_MAIN_NS

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.data.splits import read_splits
from dpclip.data.units import Units

HEADER = ("image", "caption", "patient")


@dataclass(frozen=True)
class Sample:
    name: str
    data: bytes
    caption: str
    patient: str


def read(data, cache_dir=None, **settings):
    config = DPConfig(insecure_seed=0, **settings)
    source = open_source(data, cache_dir, config)
    return Units(Records(source.splits[source.training_split(config.split)](), config), config)


def as_read(data, cache_dir=None, **settings):
    """Each row that a run reads, as its side, its unit's key, its image's hash and its texts."""
    sides = zip(("train", "held out"), read_splits(DPConfig(**settings), data, None, cache_dir), strict=True)
    return [
        (side, *row)
        for side, records in sides
        if records
        for row in zip(records.unit_keys, records.image_digests(), records.training_texts()[0], strict=True)
    ]


def keys_and_texts(data, **settings):
    """Each row's side, key and texts. A key that is a hash goes by the name of its unit's first image."""
    found = []
    sides = zip(("train", "held out"), read_splits(DPConfig(**settings), data, None, None), strict=True)
    for side, records in ((side, records) for side, records in sides if records):
        names = dict(zip(records.unit_keys[::-1], records.image_names[::-1], strict=True))
        for key, texts in zip(records.unit_keys, records.training_texts()[0], strict=True):
            found.append((side, key if isinstance(key, str) else names[key], *texts))
    return found


def as_scored(data, **settings):
    """The same for `dpclip eval` with a budget, whose data is no run's."""
    config = DPConfig(**settings)
    source = open_source(data, None, config, to_train=True)
    records = Records(source.splits[source.evaluation_split(config.split)](), config)
    rows = zip(records.unit_keys, records.image_digests(), records.training_texts()[0], strict=True)
    return [("scored", *row) for row in rows]


def seen(units):
    """Each unit's pixels and texts, in no particular order."""

    def pair(row):
        image = units.records.image(row)
        return (image.size, image.tobytes()) if image else (), units.texts[row]

    return sorted(sorted(map(pair, units.rows(unit))) for unit in range(len(units)))


def texts(units):
    return list(units.texts)


def cells(units):
    """Each row's image path, captions and key."""
    records = units.records
    return [(records.image_name(row), *units.texts[row], records.unit_keys[row]) for row in range(len(records))]


def csv_text(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_xlsx(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # text that starts with "="
    book.save(path)
    return path


def write_raw_xlsx(path, rows, strings="", formats=(), epoch=None, change=lambda name, xml: xml):
    """A sheet and its shared strings from their XML, as other programs write them. Style 1 has the first format."""
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row, code in enumerate(formats, 1):
        book.active.cell(row, 1).number_format = code
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    listed = f'<Override PartName="/{ARC_SHARED_STRINGS}" ContentType="{SHARED_STRINGS}"/></Types>'
    parts[ARC_CONTENT_TYPES] = parts[ARC_CONTENT_TYPES].replace("</Types>", listed)
    parts[ARC_SHARED_STRINGS] = f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>'
    parts["xl/worksheets/sheet1.xml"] = (
        f'<worksheet xmlns="{SHEET_MAIN_NS}"><dimension ref="A1"/><sheetData>{rows}</sheetData><pageSetup/></worksheet>'
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(name, change(name, xml))
    return path


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def json_lines(rows):
    return "".join(json.dumps(dict(zip(rows[0], row, strict=True)), ensure_ascii=False) + "\n" for row in rows[1:])


def table_variants(rows):
    """File names and contents, as people save a table whose first column is a path and whose last is a key."""
    header, *body = rows
    title = [["Export, March 2024"], ["Made by:", "the registry"], []]
    gaps = [header, *(row for line in body for row in (line, [], [""] * len(header)))]
    shouted = [[f" {name.upper()} " for name in header], *body]
    backslashes = [header, *([".\\" + row[0].replace("/", "\\"), *row[1:]] for row in body)]
    spellings = ("{}", "{}.0", " {}", "{} ")
    respelt = [header, *([*row[:-1], spellings[i % 4].format(row[-1])] for i, row in enumerate(body))]

    layouts = {"title": title + rows, "gaps": gaps, "shouted": shouted, "backslashes": backslashes, "keys": respelt}
    variants = {f"{name}.csv": csv_text(layout) for name, layout in layouts.items()}
    variants |= {f"{name}.jsonl": json_lines(layouts[name]) for name in ("shouted", "backslashes", "keys")}
    variants |= {
        "clean.csv": csv_text(rows, lineterminator="\r\n"),
        "clean.tsv": csv_text(rows, "\t"),
        "clean.jsonl": json_lines(rows),
        "lines.json": json_lines(rows),
        "semicolons.csv": csv_text(title + rows, ";"),
        "tabs.csv": csv_text(rows, "\t"),
        "quoted.csv": csv_text(rows, quoting=csv.QUOTE_ALL, lineterminator="\n"),
        "old-mac.csv": csv_text(rows, quoting=csv.QUOTE_ALL, lineterminator="\r"),
        "trailing.csv": csv_text([*row, "", ""] for row in rows),
        "joined.csv": "\ufeff" + csv_text(rows[:3]) + "\ufeff" + csv_text([header, *rows[3:]]),
        "unicode.txt": csv_text(rows, "\t").encode("utf-16"),
        "gaps.jsonl": json_lines(rows).replace("}\n", "}\r\n\r\n"),
    }
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        variants[f"{encoding}.csv"] = csv_text(rows).encode(encoding)
        variants[f"{encoding}.jsonl"] = json_lines(rows).encode(encoding)
    numbers = [header, *([*row[:-1], float(row[-1])] for row in body)]
    return variants, {"clean": rows, "numbers": numbers, **layouts}


def write_every_form(folder, samples):
    """Sources by name. Each holds the same samples, and a `patient` column."""
    rows = [list(HEADER), *([f"my scans/{s.name}", s.caption, s.patient] for s in samples)]
    for sample in samples:
        write(folder / "tables/my scans" / sample.name, sample.data)
        write(folder / "described/my scans" / sample.name, sample.data)
    files_by_name, sheets = table_variants(rows)
    forms = {name: write(folder / "tables" / name, content) for name, content in files_by_name.items()}
    for name, layout in sheets.items():
        forms[f"{name}.xlsx"] = write_xlsx(folder / f"tables/{name}.xlsx", Notes=[["see next"]], Scans=layout)
    forms["metadata file"] = write(folder / "described/metadata.csv", csv_text([["file_name", *HEADER[1:]], *rows[1:]]))
    forms["metadata file"] = forms["metadata file"].parent

    paths = Dataset.from_dict({name: [row[place] for row in rows[1:]] for place, name in enumerate(HEADER)})
    images = [{"bytes": sample.data, "path": sample.name} for sample in samples]
    embedded = Dataset.from_dict(paths[:] | {"image": images}).cast_column("image", ImageFeature())
    for name, table in {"paths.parquet": paths, "embedded.parquet": embedded}.items():
        forms[name] = folder / "tables" / name
        table.to_parquet(forms[name])
    forms["save_to_disk"] = folder / "saved"
    embedded.save_to_disk(forms["save_to_disk"])

    def files(sample):
        stem = sample.name.rpartition(".")[0]
        facts = json.dumps({"patient": int(sample.patient)}).encode()
        return [(sample.name, sample.data), (f"{stem}.txt", sample.caption.encode()), (f"{stem}.json", facts)]

    members = [member for sample in samples for member in files(sample)]
    for name, data in members:
        write(folder / "beside" / name, data)
    forms["text beside each image"] = folder / "beside"
    for shard in range(3):
        write_tar(folder / f"shards/{shard}.tar", [member for sample in samples[shard::3] for member in files(sample)])
    forms["shards"], forms["shard pattern"] = folder / "shards", str(folder / "shards/*.tar")
    forms["unsorted.tar.gz"] = write_tar(
        folder / "unsorted.tar.gz", sorted(members, key=lambda member: member[0][::-1])
    )
    return forms
