"""Data sets made of units, ordinary and hostile, in every kind of source.

Each function in `KINDS` draws a `Case`. A unit is a list of pieces (lines, records, files), which `write` saves.
"""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import pandas as pd
import pyarrow as pa
import tiny
from datasets import ClassLabel, Dataset, Features, Image, Value
from pyarrow import parquet
from reading import csv_text, write, write_tar, write_xlsx

PEOPLE = [f"p{number}" for number in range(4)]
STRANGER = "stranger"
BROKEN = b"broken"
BY_PATIENT = {"unit_column": "patient"}
CLASSES = ["cat", "dog", "train", "test"]
TEXTS = ["a cat", "007", "1.50", "café", "one, two", "first\nsecond, and more", 'say "hi"', "NA"]
WITH_A_ROW = f"a\n{STRANGER}-b.png,{STRANGER},{STRANGER}"  # unquoted, a row under another key would be a second unit
STRAY_QUOTES = ['"cat', 'ruler 12"', '12" ruler']
HOSTILE_TEXTS = ['"', '"cat', 'ruler 12"', '"a" b', "a;b\tc|d", "image", "\ufeffx", "\r", "\n", WITH_A_ROW, ""]


@dataclass(frozen=True)
class Case:
    others: list
    unit: list
    write: Callable  # from a folder and pieces, to a source
    flags: dict


@cache
def _picture():
    return tiny.png(tiny.picture(0).resize((4, 4)))


def png(name):
    """The added unit's images are all alike, so that it is one unit by their bytes too."""
    return _picture() + (b"own" if STRANGER in name or "own" in name else name.encode())


def _with_images(folder, rows):
    for row in rows:
        if row["image"].strip() and "lost" not in row["image"]:
            write(folder / row["image"], png(row["image"]))


def _rows(random, people, texts, suffixes=(".png",)):
    return [
        {"image": f"{person}-{i}{random.choice(suffixes)}", "caption": random.choice(texts), "patient": person}
        for person in people
        for i in range(random.randint(1, 2) + (person == STRANGER))
    ]


def delimited(random):
    """Some lines are joined without quoting, as scripts do it, and the unit's may be in another encoding."""
    header, mark = random.sample(["image", "caption", "patient"], 3), random.choice(",;\t")
    encoding = random.choice(["utf-8", "utf-8", "utf-16-le", "cp1252"])

    def line(row, careless):
        cells = [row[name] for name in header]
        text = mark.join(cells) + "\n" if careless else csv_text([cells], mark)
        is_odd = row["patient"] == STRANGER and random.random() < 0.1
        return row, text.encode(random.choice(["utf-8", "cp1252"]) if is_odd else encoding, "replace")

    def save(folder, pieces):
        _with_images(folder, [row for row, _ in pieces])
        return write(folder / "t.csv", csv_text([header], mark).encode(encoding) + b"".join(text for _, text in pieces))

    others = _rows(
        random, PEOPLE, ["a cat", "café"] if random.random() < 0.5 else TEXTS, random.choice([[".png"], [""]])
    )
    lines = [line(row, False) for row in others]
    if random.random() < 0.4:
        stray = {"caption": random.choice(STRAY_QUOTES)} if random.random() < 0.7 else {"image": ""}
        lines[2] = line(others[2] | stray, True)
    own = _rows(random, [STRANGER], HOSTILE_TEXTS + TEXTS, random.choice([[".png"], [".png"], [".png", "", "lost"]]))
    if quotes_pair_up := random.random() < 0.4:
        own[0]["caption"], own[-1]["caption"] = '"cat', 'ruler 12"'
    flags = BY_PATIENT | ({} if encoding == "utf-8" else {"encoding": encoding})
    return Case(lines, [line(row, quotes_pair_up or random.random() < 0.3) for row in own], save, flags)


def workbook(random):
    def save(folder, pieces):
        _with_images(folder, [row for _, row in pieces])
        sheets = {}
        for title, row in pieces:
            sheets.setdefault(title, [["A title"], list(row)]).append(list(row.values()))
        return write_xlsx(folder / "t.xlsx", **sheets)

    usual = random.choice(["Scans", "Train", "Test"])
    title = random.choice([usual, usual, usual, "train ", "Extra", "val"])
    own = _rows(random, [STRANGER], [*HOSTILE_TEXTS, 7, 1.5, True])
    return Case([(usual, row) for row in _rows(random, PEOPLE, TEXTS)], [(title, row) for row in own], save, BY_PATIENT)


def _record_fields(random, *more):
    """The others' fields beside the image, and a hostile record's."""
    usual = random.choice([["caption"], ["Text", "description"], ["te_xt", "description"], *more])
    rivals = [["Txt"], ["txt"], ["t-ext", *usual[1:]], ["text", *usual[1:]], ["captions"]]
    hostile = random.choice(rivals) if random.random() < 0.4 else usual
    value = random.choice(["x", "x", "a\nb", 7, 1.5, None, ["a", "b"], {"a": 1}])
    others = [{"patient": person} | {name: f"{name}\nof {person}" for name in usual} for person in PEOPLE]
    extra = random.choice([{}] * 6 + [{"label": "cat"}, {"image_id": 1}, {"img": "x.png"}, {"images": []}])
    return others, {random.choice(["patient", "Patient"]): STRANGER} | dict.fromkeys(hostile, value) | extra


def json_lines(random):
    name = random.choice(["t.jsonl", "t.json"])

    def save(folder, records):
        _with_images(folder, records)
        return write(folder / name, "".join(json.dumps(record) + "\n" for record in records))

    others, own = _record_fields(random, ["txt"], ["TXT"])
    others = [fields | {"image": f"{fields['patient']}.png"} for fields in others]
    return Case(others, [own | {"image": "own.png"}], save, random.choice([BY_PATIENT, {}]))


def _save_files(folder, pieces):
    for name, data in pieces:
        write(folder / name, data)
    return folder


def _samples(random):
    others, own = _record_fields(random)
    files = [(f"{fields['patient']}.png", png(fields["patient"])) for fields in others]
    files += [(f"{fields['patient']}.json", json.dumps(fields).encode()) for fields in others]
    return files, own


def sidecars(random):
    others, own = _samples(random)
    image, beside = random.choice(
        [("a.png", "a.json"), ("z.png", "z.png.json"), ("a/b.png", "a/b.json"), ("p1.png.jpg", "p1.png.json")]
    )
    return Case(others, [(image, png("own")), (beside, json.dumps(own))], _save_files, random.choice([BY_PATIENT, {}]))


def shards(random):
    def save(folder, pieces):
        for shard in {shard for shard, *_ in pieces}:
            write_tar(folder / shard, [piece[1:] for piece in pieces if piece[0] == shard])
        return folder

    others, own = _samples(random)
    usual = random.choice(["0.tar", "train-0.tar", "test-0.tar"])
    shard = random.choice([usual, usual, usual, "1.tar", "train-1.tar"])
    files = random.choice(
        [{"a.png": png("own"), "a.json": json.dumps(own).encode()}] * 3 + [{"p1.100.jpg": png("own")}]
    )
    if "p1.100.jpg" in files:  # p1.jpg would be a part of that sample, and no other unit
        files |= {"p1.100.txt": b"a stranger's caption"}
    return Case([(usual, *file) for file in others], [(shard, *file) for file in files.items()], save, {})


def person_folders(random):
    top = random.choice(["", "", "train/", "train/", "Train/", "test/"])
    others = [(f"{top}{person}/{i}.png", png(f"{person}{i}")) for person in PEOPLE for i in range(2)]
    others += [(name.replace(".png", ".txt"), f"of {name}") for name, _ in others]
    home = random.choice([f"{top}{STRANGER}"] * 4 + [STRANGER, "train", "test", f"train/{STRANGER}", f"val/{STRANGER}"])
    own = [(f"{home}/own.png", png("own")), (f"{home}/own.txt", "own")]
    if random.random() < 0.2:
        own.append((f"{home}/metadata.csv", f"file_name,text,folder\nown.png,own,{STRANGER}\n"))
    return Case(others, own, _save_files, {"unit_column": "folder"})


def class_folders(random):
    tops = random.choice([[""], [""], ["train/"], ["train/", "test/"]])
    classes = random.choice([["cat", "dog"], ["cat", "train"], ["cat", "test"], ["train", "test"]])
    names = [f"{top}{label}/{i}.png" for top in tops for label in classes for i in range(2)]
    home = random.choice([tops[0], tops[0], ""]) + random.choice([*CLASSES, "train/cat"])
    own = [(f"{home}/own.png", png("own")), *random.choice([[]] * 5 + [[(f"{home}/own.txt", "own")]])]
    return Case([(name, png(name)) for name in names], own, _save_files, {"labels": CLASSES})


def named_split(random):
    """Folders of images under --split, which may or may not be beside folders that are no split."""
    if random.random() < 0.4:
        case = random.choice([person_folders, class_folders])(random)
        return replace(case, flags=case.flags | {"split": "train"})

    def files(name, patient):
        return [(f"{name}.png", png(name)), (f"{name}.json", json.dumps({"text": name, "patient": patient}))]

    tops = random.choice([["train", "test", "unlabeled"], ["Train", "extra"], ["train"], ["a", "b"], ["test", "a"]])
    others = [file for top in tops for person in PEOPLE[:2] for file in files(f"{top}/{person}", top + person)]
    homes = random.sample(["train/", "train/a/", "Train/", "test/", "extra/", ""], random.randint(1, 2))
    own = [file for home in homes for file in files(f"{home}own", STRANGER)]
    return Case(others, own, _save_files, BY_PATIENT | {"split": random.choice(["train", "train", tops[-1]])})


def table_files(random):
    """Tables of several kinds in a folder. The unit has rows in one, or a table of its own."""

    def save(folder, pieces):
        for name in {name for name, _ in pieces}:
            path, rows = folder / name, [row for table, row in pieces if table == name]
            for row in rows:  # a path with a folder counts from the top
                _with_images(folder if "/" in row["image"] else path.parent, [row])
            path.parent.mkdir(exist_ok=True)
            if path.suffix == ".parquet":
                parquet.write_table(pa.Table.from_pylist(rows), path)
            else:
                write(path, csv_text([list(rows[0]), *(row.values() for row in rows)]))
        return folder

    names = ["metadata.csv", "a/metadata.csv", "b/metadata.csv", "train.csv", "test.csv", "0.parquet", "1.parquet"]
    usual = random.choice(names)
    table = random.choice([usual, random.choice(names), usual.replace("a/", "b/").replace("0", "1")])
    own = _rows(random, [STRANGER], TEXTS)
    if "/" in table:  # so many readable images that the others' would not be missed
        own = [own[0] | {"image": f"{table[0]}/own-{i}.png"} for i in range(10)]
    others = [(usual, row) for row in _rows(random, PEOPLE, TEXTS)]
    return Case(others, [(table, row) for row in own], save, BY_PATIENT)


def labelled(people, names=("cat", "dog"), key=None):
    features = Features(image=Image(), label=ClassLabel(names=list(names)), patient=Value(key or "string"))
    rows = [{"image": {"bytes": png(str(one)), "path": "1.png"}, "label": 0, "patient": one} for one in people]
    return Dataset.from_list(rows, features)


def parquet_parts(random):
    def save(folder, pieces):
        for name, rows in pieces:
            rows.to_parquet(folder / name)
        return str(folder / "*.parquet")

    own = labelled([STRANGER], random.choice([("cat", "dog"), ("cat", "dog"), ("dog", "cat")]))
    others = [(f"{person}.parquet", labelled([person])) for person in PEOPLE]
    return Case(others, [(random.choice(["a.parquet", "z.parquet"]), own)], save, BY_PATIENT)


def dataset_object(random):
    def save(folder, rows):
        features = Features(image=Image(), caption=Value("string"), patient=Value("string"))
        images = [{"bytes": BROKEN if row["caption"] == "" else png(row["image"]), "path": "1.png"} for row in rows]
        return Dataset.from_list([row | {"image": image} for row, image in zip(rows, images, strict=True)], features)

    return Case(_rows(random, PEOPLE, TEXTS), _rows(random, [STRANGER], HOSTILE_TEXTS), save, BY_PATIENT)


def saved(random):
    def save(folder, rows):
        case.write(folder, rows).save_to_disk(folder, num_shards=2)
        return folder

    case = dataset_object(random)
    return Case(case.others, case.unit, save, case.flags)


def coco(random):
    official, usual = random.random() < 0.5, random.choice(["train", "train", "test"])

    def entry(person, number, field, split):
        names = {"id": number, "cocoid": number, "file_name": f"{person}.png", "filename": f"{person}.png"}
        return names | {"split": split, "sentences": [{"raw": f"of {person}"}], "patient": person, field: person}

    def save(folder, entries):
        _with_images(folder, [{"image": image["filename"]} for image in entries])
        notes = [{"image_id": image["id"], "caption": image["sentences"][0]["raw"]} for image in entries]
        return write(folder / "t.json", json.dumps({"images": entries} | ({"annotations": notes} if official else {})))

    others = [entry(person, number, "Report", usual) for number, person in enumerate(PEOPLE)]
    own = entry(
        STRANGER, random.choice([9, 9, "1.0"]), random.choice(["Report", "report"]), random.choice([usual, "train"])
    )
    return Case(others, [own], save, BY_PATIENT | random.choice([{}, {"caption_column": "report"}]))


def _saved_json(document_of):
    def save(folder, records):
        _with_images(folder, records)
        return write(folder / "t.json", json.dumps(document_of(records), indent=1))

    return save


def _by_split(records):
    splits = {}
    for record in records:
        splits.setdefault(record.get("split", "train"), []).append(record)
    return splits


def json_documents(random):
    """Arrays, arrays by split, and records by image name, with split fields, conversations and numbered captions."""
    others, own = _record_fields(random, ["caption_1", "caption_2"], ["title"], ["conversations"])
    own = random.choice([own, others[0] | {"patient": STRANGER}])
    answer = [{"from": "gpt", "value": "x"}]
    own |= random.choice([{}] * 10 + [{"caption_1": "x"}, {"title": "x"}, {"messages": answer}, {"label": "cat"}])
    marks = random.choice([[], ["train", "train", "train", "val"]] * 4 + [["test"] * 4])
    others = [fields | {"image": f"{fields['patient']}.png"} for fields in others]
    others = [fields | {"split": marks[place]} for place, fields in enumerate(others)] if marks else others
    own |= {"image": random.choice(["own.png"] * 4 + ["train"])}
    own |= random.choice(
        [{"split": "train"}, {"split": "test"}, {"Split": "other"}] if marks else [{}] * 5 + [{"split": "train"}]
    )
    shape = random.choice([list, _by_split, lambda records: {record["image"]: record for record in records}])
    return Case(others, [own], _saved_json(shape), random.choice([BY_PATIENT, {}]))


def loose_tables(random):
    """With no header or compressed; with ids, unquoted commas, printed lists, a split column, or keys in the paths."""
    header = random.choice([["image", "caption"], ["split", "image", "caption"], ["caption", "id"], ["id", "caption"]])
    has_header, name = random.random() < 0.5, random.choice(["t.csv", "t.csv.gz"])
    flags = {"unit_pattern": "^([a-z0-9]+)-", "image_column": "id" if "id" in header else None}
    encoding = random.choice(["utf-8", "cp1252"])
    flags |= {"encoding": encoding} | ({} if has_header else {"columns": header})

    def line(row, careless):
        cells = [(row | {"id": row["image"][:-4], "split": "train"})[column] for column in header]
        return row, (",".join(cells) + "\n" if careless else csv_text([cells])).encode(encoding, "replace")

    def save(folder, pieces):
        _with_images(folder / "images", [row for row, _ in pieces])
        data = csv_text([header] * has_header).encode() + b"".join(text for _, text in pieces)
        return write(folder / name, gzip.compress(data) if name.endswith(".gz") else data)

    texts = ["a cat", "one, two", "café", "['a', 'b']"]
    others = [line(row, header[-1] == "caption" and random.random() < 0.5) for row in _rows(random, PEOPLE, texts)]
    own = _rows(random, [STRANGER], texts * 3 + HOSTILE_TEXTS)
    if random.random() < 0.3:
        own[0]["caption"], own[-1]["caption"] = '"cat', 'ruler, 12"'
    return Case(others, [line(row, random.random() < 0.5) for row in own], save, flags)


def captions_apart(random):
    """In a folder of their own, or in one list."""
    names = [f"images/{person}.png" for person in PEOPLE]
    others = [(name, png(name)) for name in names] + [(f"captions/{person}.txt", person) for person in PEOPLE]
    if random.random() < 0.4:
        others[len(names) :] = [("captions.txt", csv_text([["image", "caption"], *zip(names, PEOPLE, strict=True)]))]
    image = random.choice(["images/own.png"] * 4 + ["captions.png", "own.png", "p0.png", "img/p1.png"])
    text = random.choice(["captions/own.txt"] * 3 + ["text/own.txt", "caption.txt", "images/own.txt"])
    return Case(others, [(image, png(image)), (text, f"image,caption\n{image},x")], _save_files, {})


def samples_of_several_images(random):
    def files(stem):
        parts = random.sample(["", ".left", ".1", ".mask", ".right_2"], random.randint(1, 3))
        return [*((f"{stem}{part}.png", png(stem + part)) for part in parts), (f"{stem}.txt", stem.encode())]

    others, own = [file for person in PEOPLE for file in files(person)], files(random.choice([STRANGER, "p", "p0_"]))
    return Case(others, own, lambda folder, pieces: write_tar(folder / "0.tar", pieces), {})


def python_objects(random):
    others, own = _record_fields(random)
    rows = [fields | {"image": png(str(place))} for place, fields in enumerate([*others, own])]
    return Case(rows[:-1], rows[-1:], lambda folder, pieces: list(pieces), random.choice([BY_PATIENT, {}]))


def _json_text(records, form):
    if form == "lines":
        return "".join(json.dumps(record) + "\n" for record in records)
    return json.dumps({"array": records, "listed": {"data": records}}[form], indent=1)


def _write_table(path, records):
    """In the format that the name says. Where there is a header, it has every record's fields."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".json", ".jsonl"):
        return write(path, _json_text(records, "lines" if path.suffix == ".jsonl" else "array"))
    frame = pd.DataFrame(records).fillna("")
    if path.suffix == ".parquet":
        frame.to_parquet(path)
        return path
    rows = [list(frame), *frame.to_numpy().tolist()]
    return write_xlsx(path, Scans=rows) if path.suffix == ".xlsx" else write(path, csv_text(rows))


def _write_samples(path, records):
    """As a shard, or as a folder. A record's `txt` and `cls` are files of their own."""
    files = []
    for record in records:
        stem = record["image"].removesuffix(".png")
        files += [(record["image"], png(record["image"])), (f"{stem}.json", json.dumps(record).encode())]
        files += [(f"{stem}.{name}", record[name].encode()) for name in ("txt", "cls") if name in record]
    return write_tar(path, files) if path.suffix == ".tar" else _save_files(path, files)


def _person(name, **fields):
    return {"image": f"{name}.png", "patient": name} | fields


ODD_VALUES = [{"a": 1}, [{"a": 1}], [["x"]], [], ["x"], None, 7, True, "", "val", "failed_to_download"]
ODD_FIELDS = ["status", "status", "Status", "split", "label", "title", "text", "url", "image_id", "cls", "txt"]


def odd_records(random):
    """Records with no header, in every form that has them. The unit's has any field, in any spelling, of any type."""
    form = random.choice(["t.jsonl", "t.json", "0.tar", "folder", "list", "frame"])
    usual = random.choice([["caption"], ["title"], ["caption_1"], ["label"], ["title", "label"], ["cls"]])
    others = [_person(person, status="success", **dict.fromkeys(usual, "cat")) for person in [*PEOPLE, "p4"]]
    others[1]["status"] = "failed_to_download"
    name = random.choice(ODD_FIELDS)
    own = _person(STRANGER, **dict.fromkeys(usual if random.random() < 0.8 else [], "dog"))
    own[name] = "0" if name in ("cls", "txt") else random.choice(ODD_VALUES)

    def save(folder, records):
        _with_images(folder, records)
        if form in ("list", "frame"):
            records = [record | {"image": str(folder / record["image"])} for record in records]
            return records if form == "list" else pd.DataFrame(records)
        write(folder / "classnames.txt", "dog\ncat")
        return (_write_table if form.startswith("t.") else _write_samples)(folder / form, records)

    labels = {"labels": CLASSES} if usual == ["label"] or random.random() < 0.1 else {}
    return Case(others, [own], save, BY_PATIENT | labels)


def shards_with_a_class_list(random):
    """The list counts only where a sample has a `.cls`."""

    def save(folder, records):
        write(folder / "classnames.txt", "dog\ncat")
        return _write_samples(folder / "0.tar", records)

    choices = [{"title": "a"}, {"text_1": "a"}, {"txt": "a"}, {"cls": "1"}, {"cls": "1", "report": "a"}]
    usual = random.choice(choices)
    own = _person(STRANGER, **random.choice([usual, usual | {"cls": "0"}, random.choice(choices)]))
    return Case([_person(person, **usual) for person in PEOPLE], [own], save, BY_PATIENT)


def json_files(random):
    """A file for each unit, under one pattern."""

    def save(folder, pieces):
        for record, text in pieces:
            _with_images(folder, [record])
            write(folder / f"{record['patient']}.json", text)
        return str(folder / "*.json")

    def piece(person, form):
        record = _person(person, caption=person)
        return record, json.dumps(record, indent=1) if form == "indented" else _json_text([record], form)

    usual, forms = random.choice(["lines", "lines", "array"]), ["lines", "array", "listed", "indented"]
    own = piece(random.choice([STRANGER, "a"]), random.choice(forms))
    return Case([piece(person, usual) for person in PEOPLE], [own], save, BY_PATIENT)


def _in_splits(random):
    """Pairs of a split and a record. Each split of the others has two or three units."""
    splits = random.choice(
        [["train", "test"], ["train", "test"], ["train", "val"], ["train", "val", "test"], ["train"]]
    )
    others = [
        (split, _person(f"{split}{number}", caption=split))
        for split in splits
        for number in range(random.randint(2, 3))
    ]
    homes = random.sample(["train", "train", "val", "dev", "validation", "test", "extra"], random.choice([1, 1, 2]))
    return others, [(home, _person(f"own{n}", caption="own", patient=STRANGER)) for n, home in enumerate(homes)]


def _grouped(pieces):
    groups = {}
    for name, record in pieces:
        groups.setdefault(name, []).append(record)
    return groups


def _split_flags(random):
    return BY_PATIENT | random.choice([{}] * 5 + [{"eval_split": "test"}, {"eval_split": "val"}])


def held_out_by_column(random):
    """In every form of table, and in Karpathy's file."""
    form = random.choice(["t.csv", "t.jsonl", "t.json", "t.parquet", "t.xlsx", "0.tar", "karpathy", "list"])

    def save(folder, pieces):
        records = [record | {"split": split} for split, record in pieces]
        _with_images(folder, records)
        if form == "list":
            return [record | {"image": png(record["image"])} for record in records]
        if form == "karpathy":
            entries = [x | {"filename": x["image"], "sentences": [{"raw": x["caption"]}]} for x in records]
            return write(folder / "t.json", json.dumps({"images": entries}))
        return (_write_samples if form == "0.tar" else _write_table)(folder / form, records)

    return Case(*_in_splits(random), save, _split_flags(random))


def held_out_by_name(random):
    """Splits as files, shards, folders, sheets or the keys of a document."""
    form = random.choice([".csv", ".jsonl", ".parquet", ".xlsx", ".tar", "", "sheets", "keys"])

    def save(folder, pieces):
        groups = _grouped(pieces)
        if form not in (".tar", ""):
            _with_images(folder, [record for _, record in pieces])
        if form == "sheets":
            sheets = {name: [list(own[0]), *(record.values() for record in own)] for name, own in groups.items()}
            return write_xlsx(folder / "t.xlsx", **sheets)
        if form == "keys":
            return write(folder / "t.json", json.dumps(groups))
        for name, records in groups.items():
            (_write_samples if form in (".tar", "") else _write_table)(folder / f"{name}{form}", records)
        return folder

    return Case(*_in_splits(random), save, _split_flags(random))


def held_out_both_ways(random):
    """The others' splits are in a column or in sheets, and the unit brings a file."""
    form, name = random.choice([".csv", ".jsonl", ".xlsx", "sheets"]), random.choice(["train", "train", "test"])
    others, own = _in_splits(random)

    def save(folder, pieces):
        _with_images(folder, [record for _, record in pieces])
        theirs = [piece for piece in pieces if piece not in own]
        if form == "sheets":
            sheets = {x: [list(rows[0]), *(row.values() for row in rows)] for x, rows in _grouped(theirs).items()}
            write_xlsx(folder / f"{name}.xlsx", **sheets)
        else:
            _write_table(folder / f"{name}{form}", [record | {"split": split} for split, record in theirs])
        for home, records in _grouped(piece for piece in pieces if piece in own).items():
            if home != name:
                _write_table(folder / f"{home}.{'xlsx' if form == 'sheets' else 'csv'}", records)
        return folder

    return Case(others, own, save, _split_flags(random))


SPLIT_KINDS = [held_out_by_column, held_out_by_name, held_out_both_ways]
KINDS = [
    *(odd_records, shards_with_a_class_list, json_files, *SPLIT_KINDS),
    *(json_documents, loose_tables, captions_apart, samples_of_several_images, python_objects),
    *(delimited, workbook, json_lines, sidecars, shards, person_folders, class_folders, named_split),
    *(table_files, parquet_parts, dataset_object, saved, coco),
]
