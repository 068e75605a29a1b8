"""Every form of source gives the same units, pixels and captions, with no request and no stray copy."""

import gzip
import io
import json
import pickle
import socket
import tarfile
import tempfile
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tiny
from datasets import DatasetDict
from pyarrow import parquet as arrow_parquet
from reading import (
    Sample,
    cells,
    csv_text,
    json_lines,
    read,
    seen,
    texts,
    write,
    write_every_form,
    write_tar,
    write_xlsx,
)

from dpclip import UserError
from dpclip.data.readers import shards, storage, text
from dpclip.data.sources import open_source

WORDS = ["NA", "None", "007", "1e5", "null", "café", "5 €", "猫", '12"', '"a, b"', "a;b", "a\tb", "=1+1", "image", "\\"]
PNG = [tiny.png(tiny.picture(seed)) for seed in range(12)]


def random_samples(seed):
    random = np.random.default_rng(seed)
    captions = [" ".join(random.choice(WORDS, random.integers(1, 4))) for _ in PNG]
    return [Sample(f"scan é {i}.png", PNG[i], captions[i], str(random.integers(15, 20))) for i in range(len(PNG))]


def expected(samples):
    units = {}
    for seed, sample in enumerate(samples):
        picture = tiny.picture(seed)
        units.setdefault(sample.patient, []).append(((picture.size, picture.tobytes()), (sample.caption,)))
    return sorted(map(sorted, units.values()))


def test_every_form_gives_the_same_people_with_no_request_and_no_copy(tmp_path, monkeypatch):
    samples = random_samples(0)
    forms, wanted = write_every_form(tmp_path / "data", samples), expected(samples)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a network request"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "default")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # so that any use of it fails
    for name, source in forms.items():
        units = read(source, unit_column="patient")
        assert seen(units) == wanted, name
        pickle.dumps(units.records.table)  # as a spawned worker needs it
    assert len(forms) > 40 and set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet", ".tar", ".tar.gz"])
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, suffix):
    rows = [["image", "caption"], *([f"{i}.png", f'a "thing", {i}'] for i in range(3))]
    members = [member for i in range(3) for member in [(f"{i}.png", PNG[i]), (f"{i}.json", b'{"caption": "a"}')]]
    for name, data in members[::2]:
        write(tmp_path / name, data)
    path, records = tmp_path / f"table{suffix}", [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    {
        ".csv": lambda: write(path, csv_text(rows)),
        ".jsonl": lambda: write(path, "\n".join(map(json.dumps, records))),
        ".xlsx": lambda: write_xlsx(path, Scans=rows),
        ".parquet": lambda: arrow_parquet.write_table(pa.Table.from_pylist(records), path),
    }.get(suffix, lambda: write_tar(path, members))()
    assert len(read(path)) == 3
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for attempt in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(len(data), size=3)] = random.integers(256, size=3)
        write(path, data[: random.integers(len(data)) if attempt % 4 == 0 else None].tobytes())
        try:
            seen(read(path))
        except UserError:
            refused += 1
    assert refused


def test_class_folders_need_public_labels_and_may_hold_splits(tmp_path):
    for seed, name in enumerate(["train/cat/1.png", "train/dog/old/1.PNG", "train/rare/2.png", "val/cat/1.png"]):
        write(tmp_path / name, PNG[seed])
    for litter in ("train/cat/._1.png", "__MACOSX/train/cat/1.png", "train/Thumbs.db", "README.txt", "~$a.xlsx"):
        write(tmp_path / litter, "litter")
    with pytest.raises(UserError, match="would be private"):
        read(tmp_path)
    units = read(tmp_path, labels=["cat", "dog"], templates=["{}"], label_column="folder")
    assert texts(units) == [("cat",), ("dog",), ()]
    assert [units.records.image(row).tobytes() for row in range(3)] == [tiny.picture(i).tobytes() for i in range(3)]
    assert open_source(tmp_path).held_out_split() == "val"
    (tmp_path / "val").rename(tmp_path / "bus")
    with pytest.raises(UserError, match="'train' beside 'bus'"):
        read(tmp_path, labels=["bus", "train"], label_column="folder")


def test_a_folder_for_each_person(tmp_path):
    for seed, name in enumerate(["ann/2020/a", "ann/2021/a", "bo/2020/a"]):
        write(tmp_path / f"{name}.png", PNG[seed])
        write(tmp_path / (f"{name}.png.txt" if seed else f"{name}.txt"), f"one {seed}\r\ntwo".encode("utf-16"))
    (tmp_path / "ann/loop").symlink_to(tmp_path)
    assert cells(read(tmp_path, unit_column="folder", image_root="elsewhere")) == [
        ("ann/2020/a.png", "one 0", "two", "ann"),
        ("ann/2021/a.png", "one 1", "two", "ann"),
        ("bo/2020/a.png", "one 2", "two", "bo"),
    ]
    write(tmp_path / "loose.png", PNG[3])
    with pytest.raises(UserError, match=r"'loose\.png' has nothing in column 'folder'"):
        read(tmp_path, unit_column="folder")


def test_one_caption_file_cannot_switch_the_others_from_labels_to_captions(tmp_path):
    for seed in range(3):
        write(tmp_path / f"cat/{seed}.png", PNG[seed])
    write(tmp_path / "cat/0.txt", "a caption")
    with pytest.raises(UserError, match=r"Only some rows have 'txt'.*--caption-column"):
        read(tmp_path, labels=["cat"])
    assert texts(read(tmp_path, labels=["cat"], label_column="label")) == [("a photo of a cat.",)] * 3
    assert texts(read(tmp_path)) == [("a caption",), (), ()]


def test_tables_in_a_folder_are_splits_or_parts_and_never_two_versions(tmp_path):
    for seed, split in enumerate(["train", "test"]):
        write(tmp_path / f"hub/{split}/1.png", PNG[seed])
        write(tmp_path / f"hub/{split}/2.png", PNG[seed + 2])
        write(
            tmp_path / f"hub/{split}/metadata.jsonl",
            json_lines([("file_name", "text"), ("1.png", "a"), ("2.png", "b")]),
        )
        write(tmp_path / f"two/{seed}.png", PNG[seed])
        write(tmp_path / f"two/list-{seed}.csv", f"image,caption\n{seed}.png,{split}\n")
    found = {pixels for [((_, pixels), _)] in seen(read(tmp_path / "hub", split="test"))}
    assert found == {tiny.picture(seed).tobytes() for seed in (1, 3)}
    with pytest.raises(UserError, match="several tables"):
        read(tmp_path / "two")
    assert texts(read(str(tmp_path / "two/list-*.csv"))) == [("train",), ("test",)]
    write(tmp_path / "two/list-2.csv", "caption,image\na,0.png\n")
    with pytest.raises(UserError, match="differ in their columns"):
        read(str(tmp_path / "two/list-*.csv"))


def test_a_saved_dataset_keeps_its_splits_and_classes(tmp_path, rows):
    DatasetDict(train=rows.remove_columns("caption"), test=rows.select([0])).save_to_disk(tmp_path)
    assert read(tmp_path).texts[1] == ("a photo of a green.",)
    assert len(read(tmp_path, split="test")) == 1
    next(tmp_path.glob("train/*.arrow")).write_bytes(b"broken")
    with pytest.raises(UserError, match="Save it again"):
        read(tmp_path)


def test_coco_entries_may_name_a_person(tmp_path):
    folder = tiny.save_official_coco(tmp_path, {"train2017": range(4)})
    document = json.loads((file := folder / "annotations/captions_train2017.json").read_text())
    for image in document["images"]:
        image["patient"] = image["id"] // 2
    file.write_text(json.dumps(document))
    assert read(file, unit_column="patient").records.unit_keys == ["0", "0", "1", "1"]


def test_shards_may_repeat_names_and_give_classes_by_index(tmp_path, monkeypatch):
    for shard in range(2):
        write_tar(tmp_path / f"data/train/{shard}.tar", [("./0.png", PNG[shard]), ("0.cls", b"%d\n" % shard)])
    write_tar(tmp_path / "data/test/0.tar", [("0.png", PNG[2]), ("0.cls", b"0")])
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    units = read(tmp_path / "data", tmp_path / "cache", labels=["cat", "dog"], templates=["{}"])
    assert (len(units), texts(units)) == (2, [("cat",), ("dog",)])
    assert units.records.image(1).tobytes() == tiny.picture(1).tobytes()
    assert len(list(tmp_path.glob("cache/*.arrow"))) == 1 and (tmp_path / "cache").stat().st_mode & 0o777 == 0o700


def test_a_shard_never_borrows_a_file_for_an_empty_or_oversized_member(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "MAX_IMAGE_BYTES", 20_000)
    images = {"empty": b"", "large": PNG[0] + bytes(20_000), "a": PNG[1], "b": PNG[2]}
    for name in images:
        write(tmp_path / f"{name}.png", PNG[3])
    write_tar(tmp_path / "a.tar", [*((f"{name}.png", data) for name, data in images.items()), ("a.txt", b"a")])
    units = read("a.tar", image_root=tmp_path)
    assert [units.records.image(row) is None for row in range(len(units))] == [True, True, False, False]


@pytest.mark.parametrize("fault", ["cut at a header", "cut in a file", "damaged header", "link", "repeat"])
def test_a_shard_never_loses_samples_silently(tmp_path, fault):
    members = [("0.png", PNG[0]), ("0.txt", b"a"), ("1.png", PNG[1]), ("0.txt" if fault == "repeat" else "1.txt", b"b")]
    path = write_tar(tmp_path / "a.tar", members)
    with tarfile.open(path, "a") as archive:
        start, link = archive.getmember("1.png").offset, tarfile.TarInfo("2.png")
        link.type, link.linkname = tarfile.SYMTYPE, "0.png"
        if fault == "link":
            archive.addfile(link)
    data = path.read_bytes()
    damaged = data[:start] + b"x" * 512 + data[start + 512 :]
    write(
        path,
        {"cut at a header": data[:start], "cut in a file": data[: start + 600], "damaged header": damaged}.get(
            fault, data
        ),
    )
    with pytest.raises(UserError, match=r"a\.tar"):
        read(path)


def test_archives_that_expand_too_far_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_EXPANSION_ALLOWED_ANYWAY", 0)
    zeros = bytes(4 << 20)
    write_tar(tmp_path / "member.tar.gz", [("0.png", zeros)])
    header = io.BytesIO()
    with tarfile.open(fileobj=header, mode="w", pax_headers={"comment": "x" * len(zeros)}):
        pass
    write(tmp_path / "header.tar.gz", gzip.compress(header.getvalue()))
    with zipfile.ZipFile(write_xlsx(tmp_path / "a.xlsx", Scans=[["image"]]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", zeros)
    arrow_parquet.write_table(pa.table({"image": [zeros]}), tmp_path / "a.parquet", compression="zstd")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="expands to more than the limit of 100 times"):
            read(path)


def test_a_mistyped_file_name_is_not_sent_to_the_hub(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("a request"))
    for name in ("scans.csv", "ward/scans.tar.gz", "scans.xls", "scans.ndjson"):
        with pytest.raises(UserError, match="no file or folder"):
            open_source(name)
