"""Data in the layouts of public sets: the right rows, or a message that names the flag which settles it."""

import bz2
import gzip
import json
import lzma
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
from datasets import Dataset
from neighbours import png
from reading import as_read, csv_text, write, write_tar, write_xlsx
from reading import keys_and_texts as seen
from releases import card_of, refusal, train_on

from dpclip import DPConfig, UserError
from dpclip.data.inspection import inspect_data
from dpclip.release.verify import verify

NAMES = ["1.png", "2.png", "3.png", "4.png"]
TEXTS = [["a café, by night", 'it\'s "open"'], ["two"], ["three"], ["four"]]
SPLITS = ["train", "train", "val", "test"]
RECORDS = [{"image": name, "captions": texts} for name, texts in zip(NAMES, TEXTS, strict=True)]
MARKED = [record | {"split": split} for record, split in zip(RECORDS, SPLITS, strict=True)]
ALL = [("train", name, *texts) for name, texts in zip(NAMES, TEXTS, strict=True)]
BY_SPLIT = [*ALL[:2], ("held out", *ALL[2][1:])]


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        write(tmp_path / "Images" / name, png(name))
    return tmp_path


def turns(texts, who="from", what="value", ask="human", answer="gpt"):
    return [{who: speaker, what: said} for text in texts for speaker, said in ((ask, "<image>\nWhat?"), (answer, text))]


def in_a_cell(printed, records=RECORDS):
    return csv_text([list(records[0]), *((own | {"captions": printed(own["captions"])}).values() for own in records)])


NUMBERED = [
    ["image", "Caption 2", "caption_1"],
    *([name, "".join(x[1:]), x[0]] for name, x in zip(NAMES, TEXTS, strict=True)),
]
FILES = {
    "array.json": (json.dumps(RECORDS, ensure_ascii=False), ALL),
    "indented.json": (json.dumps({"info": {"a": 1}, "licenses": [1], "data": RECORDS}, indent=2), ALL),
    "by-name.json": (json.dumps(dict(zip(NAMES, TEXTS, strict=True))), ALL),
    "by-split.json": (json.dumps({"test": RECORDS[3:], "train": RECORDS[:2], "val": RECORDS[2:3]}), BY_SPLIT),
    "lines.json": ("\n".join(json.dumps(x | {"annotations": [{"box": 1}]}) for x in RECORDS), ALL),
    "marked.json": (json.dumps(MARKED), BY_SPLIT),
    "marked.jsonl": ("\n".join(map(json.dumps, MARKED)), BY_SPLIT),
    "marked.csv": (in_a_cell(json.dumps, MARKED).replace("train", " Training", 1), BY_SPLIT),
    "llava.json": (json.dumps([{"image": x["image"], "conversations": turns(x["captions"])} for x in RECORDS]), ALL),
    "chat.jsonl": (
        "\n".join(
            json.dumps({"image": x["image"], "messages": turns(x["captions"], "role", "content", "user", "assistant")})
            for x in RECORDS
        ),
        ALL,
    ),
    "json-cell.csv": (in_a_cell(json.dumps), ALL),
    "python-cell.csv": (in_a_cell(repr), ALL),
    "numpy-cell.csv": (in_a_cell(lambda texts: str(np.array(texts))), ALL),
    "numbered.csv": (csv_text(NUMBERED), ALL),
}


@pytest.mark.parametrize("name", FILES)
def test_a_layout_is_read_alike_in_any_encoding_and_compression(folder, name):
    text, expected = FILES[name]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert seen(write(folder / name, text.encode(encoding))) == expected
    assert seen(write(folder / name, text.encode("cp1250")), encoding="cp1250") == expected
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        assert seen(write(folder / f"{name}.{suffix}", module.compress(text.encode()))) == expected
    with pytest.raises(UserError, match="compress it again"):
        seen(write(folder / f"{name}.gz", gzip.compress(text.encode())[:-9]))


def test_a_compressed_table_may_not_swell(folder, monkeypatch):
    monkeypatch.setattr("dpclip.data.readers.text._EXPANSION_ALLOWED_ANYWAY", 0)
    with pytest.raises(UserError, match="expands to more than"):
        seen(write(folder / "t.csv.gz", gzip.compress(b"\n" * (1 << 20))))


def test_python_objects_and_parquet(folder, monkeypatch):
    monkeypatch.chdir(folder / "Images")
    conversations = Dataset.from_list([{"image": x["image"], "conversations": turns(x["captions"])} for x in RECORDS])
    assert seen(conversations) == seen(RECORDS) == ALL
    assert seen(pd.DataFrame(MARKED).astype({"split": "category"})) == BY_SPLIT
    assert seen(Dataset.from_list(MARKED).class_encode_column("split")) == BY_SPLIT
    people = pd.DataFrame({"image": NAMES[:2], "text": ["a", None]}, index=pd.Index([2**60 + 1, 2**60], name="patient"))
    assert seen(people, unit_column="patient") == [("train", str(2**60 + 1), "a"), ("train", str(2**60))]
    mixed = [
        {"image": tiny.picture(0)},
        {"image": png("2.png"), "text": "b"},
        {"image": folder / "Images/3.png", "text": "c"},
    ]
    assert [(bool(image), texts) for _, _, image, texts in as_read(mixed)] == [
        (True, ()),
        (True, ("b",)),
        (True, ("c",)),
    ]


def test_a_split_column_is_never_guessed_at(folder):
    def table(*splits):
        return write(folder / "t.csv", csv_text([["image", "text", "Split"], *zip(NAMES, "abcd", splits, strict=True)]))

    def sides(source, **flags):
        return [(side, text) for side, _, text in seen(source, **flags)]

    for splits in (["train", "", "val", "test"], [0, 0, 1, 2], ["train", "query", "val", "val"], ["test"] * 4):
        with pytest.raises(UserError, match="--split-column none"):
            seen(table(*splits))
        assert len(seen(table(*splits), split_column="none")) == 4
    assert sides(table(0, 2, 1, 2), split_column="split", split="0", eval_split="1") == [
        ("train", "a"),
        ("held out", "c"),
    ]
    assert sides(table(*SPLITS), eval_split="test")[2:] == [("held out", "d")]
    assert {text for _, text in sides(table("train", "train", "train", "test"), eval_fraction=0.5)} == set("abc")
    book = write_xlsx(folder / "t.xlsx", Scans=[["image", "text", "split"], *zip(NAMES, "abcd", SPLITS, strict=True)])
    assert sides(book) == [("train", "a"), ("train", "b"), ("held out", "c")]
    table(*SPLITS).rename(write(folder / "two/train.csv", ""))
    write(folder / "two/test.csv", "image,text\n4.png,z")
    assert sides(folder / "two", image_root=folder / "Images") == [("train", "a"), ("train", "b"), ("held out", "z")]


@pytest.mark.parametrize(
    ("usual", "hostile", "flags"),
    [
        ({"report": "a", "title": "b"}, {"report": {"a": 1}, "title": "b"}, {}),
        ({"label": "A|B"}, {"label": ["A"]}, {"labels": ["A", "B"]}),
        ({"text": "a", "url": "u", "status": "ok"}, {"text": "a", "error_message": "x", "status": ["ok"]}, {}),
    ],
)
def test_one_records_types_change_no_other_record(folder, usual, hostile, flags):
    records = [usual | {"image": "1.png"}, usual | {"image": "2.png"}, hostile | {"image": "3.png"}]
    before = seen(write(folder / "t.json", json.dumps(records[:2])), **flags)
    assert len(before) == 2 and len(before[0]) > 2
    with suppress(UserError):
        assert seen(write(folder / "t.json", json.dumps(records)), **flags)[:2] == before


def test_one_caption_never_takes_the_place_of_a_shards_classes(tmp_path):
    write(tmp_path / "classnames.txt", "cat")
    members = [x for n in "012" for x in ((f"{n}.abnormal.png", png(n)), (f"{n}.cls", b"0"))]
    assert [row[2] for row in seen(write_tar(tmp_path / "0.tar", members))] == ["a photo of a cat."] * 3
    with pytest.raises(UserError, match="Only some rows have 'txt'"):
        seen(write_tar(tmp_path / "0.tar", [*members, ("2.txt", b"x")]))


@pytest.mark.parametrize("cell", [[0, 0, 1], "[1.0, 0.0, 0.0]", "1|0"])
def test_a_vector_of_marks_is_not_read_as_indices(folder, cell):
    with pytest.raises(UserError, match="a 0 or 1 for each class"):
        seen(write(folder / "t.json", json.dumps([{"image": "1.png", "label": cell}])), labels=list("ABC"))


def test_a_table_with_no_header_needs_its_columns_named(folder):
    lines, flags = [("one; two", "1.png"), ("three", "2.png")], {"columns": ["caption", "image"]}
    expected = [("train", image, text) for text, image in lines]
    with pytest.raises(UserError, match="--columns"):
        seen(write(folder / "t.tsv", csv_text(lines, "\t")))
    assert seen(folder / "t.tsv", **flags) == seen(write_xlsx(folder / "t.xlsx", S=lines), **flags) == expected
    with pytest.raises(UserError, match="--delimiter"):
        seen(write(folder / "t.csv", csv_text(lines, ";")), **flags)
    assert seen(folder / "t.csv", delimiter="semicolon", **flags) == expected


def test_unquoted_commas_join_only_a_last_caption_that_follows_the_image(folder):
    assert seen(write(folder / "t.csv", 'id,image,caption\n1,1.png,a, b, 5" c')) == [("train", "1.png", 'a, b, 5" c')]
    for text in (
        "image,caption\n1.png,cat,17",
        "image,patient,caption\n1.png,Doe, Jo,cat",
        'image,caption\n1.png,"a", b',
        'image,caption\n1.png,"a\nb", c',
    ):
        with pytest.raises(UserError, match="but the header names"):
            seen(write(folder / "t.csv", text))


def test_ids_titles_and_several_named_columns(folder, cli):
    table = write(folder / "t.csv", "id,Product Title,a,b\n1,Hat,x,y\n2,Cap,,z\n3,Bag,,\n9,Lost,,")
    assert [bool(image) for *_, image, _ in as_read(table, image_column="id")] == [True, True, True, False]
    assert seen(table, image_column="id")[0] == ("train", "1", "Hat")
    for flags in (["a", "b"], ["a,b"], ["a", "--caption-column", "b"]):
        given = ["--data", table, "--image-column", "id", "--output", folder / "run", "--json"]
        assert json.loads(cli("inspect", *given, "--caption-column", *flags)[1])["pairs"] == 3
    write(folder / "Images/1.jpg", png("other"))
    with pytest.raises(UserError, match="A row may mean"):
        seen(table, image_column="id")


def test_a_title_never_takes_the_place_of_public_classes(folder):
    table = write(folder / "t.csv", "image,title,label\n1.png,Hat,Edema|Mass\n2.png,Cap,Mass")
    flags = {"labels": ["Edema", "Mass"], "templates": ["{}"]}
    assert seen(table, **flags) == [("train", "1.png", "Edema", "Mass"), ("train", "2.png", "Mass")]


def test_captions_in_a_file_or_a_folder_beside_the_images(folder):
    listed = write(
        folder / "captions.txt",
        csv_text([["image", "caption"], *((x, y) for x, *ys in (r[1:] for r in ALL) for y in ys)]),
    )
    assert seen(folder) == [("train", name, text) for _, name, *texts in ALL for text in texts]
    listed.unlink()
    for name, texts in zip(NAMES, TEXTS, strict=True):
        write(folder / "captions" / name.replace("png", "txt"), "\r\n".join(texts))
    assert seen(folder) == [("train", f"Images/{name}", *texts) for _, name, *texts in ALL]


def test_img2dataset(tmp_path, caplog):
    index = {
        "url": list("abc"),
        "status": ["success", "failed_to_download", "success"],
        "error_message": [None, "404", None],
    }
    Dataset.from_dict(index | {"caption": list("abc"), "jpg": [png("a"), None, png("c")]}).to_parquet(
        tmp_path / "p/0.parquet"
    )
    assert [row[2] for row in seen(tmp_path / "p")] == ["a", "c"] and "1 rows are left out" in caplog.text
    Dataset.from_dict(index).to_parquet(tmp_path / "f/00000.parquet")
    write(write(tmp_path / "f/00000/0.jpg", png("a")).with_suffix(".txt"), "a")
    assert seen(tmp_path / "f") == [("train", "00000/0.jpg", "a")]


def test_a_sample_is_one_unit_and_braces_name_shards(tmp_path):
    names = [
        "0.jpg",
        "0.mask.png",
        "1.left.jpg",
        "1.right.jpg",
        "2.0.jpg",
        "2.1.jpg",
        "2024.01.05.jpg",
        "2024.01.06.jpg",
    ]
    for shard in range(3):
        captions = [(f"{stem}.txt", stem.encode()) for stem in ("0", "1", "2", "2024.01.05", "2024.01.06")]
        write_tar(tmp_path / f"{shard:02}.tar", [(name, png(f"{shard}{name}")) for name in names] + captions)
    rows = seen(str(tmp_path / "{00..01}.tar"))
    assert [text for *_, text in rows] == ["0", "1", "1", "2", "2", "2024.01.05", "2024.01.06"] * 2
    assert len({key for _, key, *_ in as_read(str(tmp_path / "{00..01}.tar"))}) == 10
    assert seen(f"{tmp_path}/00.tar::{tmp_path}/01.tar") == rows
    for pattern, message in (("{00..03}", "which is no file"), ("{0..99999999999}", "the limit"), ("{0..9", "braces")):
        with pytest.raises(UserError, match=message):
            seen(str(tmp_path / f"{pattern}.tar"))


def test_bare_indices_are_never_class_names(cli, models, tmp_path):
    write_tar(
        tmp_path / "test/0.tar",
        [x for n in range(4) for x in ((f"{n}.png", png(str(n))), (f"{n}.cls", b"%d" % (n % 2)))],
    )
    command = ["eval", "zeroshot", "--model", models["clip"], "--data", tmp_path, "--json"]
    assert "--labels" in refusal(cli(*command))
    write(tmp_path / "classnames.txt", "cat\ncat\n")
    assert set(json.loads(cli(*command)[1])["classes"]) == {"cat (0)", "cat (1)"}


@pytest.fixture
def patients(tmp_path):
    rows = [[f"patient{n // 2:02}/study{n}.png", f"text {n}", n, f"x{n // 2}"] for n in range(16)]
    for name, *_ in rows:
        write(tmp_path / name, png(name))
    return write(tmp_path / "t.csv", csv_text([["path", "report", "study", "deid_patient_id"], *rows]))


def test_a_person_who_is_not_the_key_is_pointed_out(patients, tmp_path):
    def warnings(**flags):
        return " ".join(inspect_data(DPConfig(data=patients, output=tmp_path / "run", **flags)).warnings)

    assert all("--unit-column deid_patient_id" in warnings(unit_column=key) for key in (None, "study"))
    assert not warnings(unit_column="deid_patient_id") and not warnings(unit_pattern=r"patient(\d+)")
    patients.write_text(patients.read_text().replace("deid_patient_id", "other"))
    assert r"--unit-pattern '(patient\d+)'" in warnings()


def test_a_pattern_defines_the_unit_for_cards_accounts_and_later_runs(trainer, cli, patients, tmp_path):
    pattern = {"unit_pattern": r"(patient\d+)/"}
    assert [key for _, key, _ in seen(patients, **pattern)] == [f"patient{n // 2:02}" for n in range(16)]
    for flags, message in (
        ({"unit_pattern": "(patient00)"}, "finds no key.* line 4"),
        ({"unit_pattern": "("}, "no regular"),
        (pattern | {"unit_column": "study"}, "not both"),
    ):
        with pytest.raises(UserError, match=message):
            seen(patients, **flags)
    run = partial(trainer, train=patients, batch_size=4, declared_units=8)
    folder = run(**pattern).train().model_folder
    assert verify(folder).record["unit_pattern"] == pattern["unit_pattern"] and "the match of (patient" in card_of(
        folder
    )
    cli("account", "open", tmp_path / "account", "--epsilon", 8, "--unit-pattern", pattern["unit_pattern"])
    run(account=tmp_path / "account", noise_multiplier=9, **pattern)
    for other in ({"unit_column": "deid_patient_id"}, {"unit_pattern": r"patient(\d+)"}, {"accept": ["person-key"]}):
        with pytest.raises(UserError, match="another definition of a unit"):
            run(account=tmp_path / "account", noise_multiplier=9, **other)
        with pytest.raises(UserError, match="cannot be added up"):
            train_on(folder, patients, tmp_path / "next", batch_size=4, **other)


def test_a_key_that_yaml_takes_for_a_comment_stops_a_new_run(cli, models, patients, tmp_path):
    flags = ["--data", patients, "--output", tmp_path / "run", "--config", tmp_path / "c.yaml"]
    train = ["train", "--model", models["clip"], "--noise-multiplier", 1, "--declared-units", 16, *flags, "--json"]
    write(tmp_path / "c.yaml", "steps: 1e0\r\nunit_column: #Patient\r\n".encode("utf-16"))
    assert "in quotes" in refusal(cli(*train)) and not (tmp_path / "run").exists()
    status, _, err = cli("inspect", *flags)
    assert status == 0 and "#Patient as a comment" in err
    write(tmp_path / "c.yaml", "steps: 1e0\nunit_column: null  # images\naccept: [person-key]\n")
    assert json.loads(cli(*train)[1])["events"][0]["steps"] == 1
    write(tmp_path / "c.yaml", "steps: 1e0\nunit_column: #Patient\n")
    assert cli(*train, "--resume")[0] == 0


def test_inspect_counts_pairs_and_the_share_that_is_cut(folder):
    table = write(folder / "t.json", json.dumps([MARKED[0], MARKED[1] | {"captions": ["a " * 70, "b"]}, MARKED[2]]))
    found = inspect_data(DPConfig(data=table, output=folder / "run"))
    assert (found.pairs, found.held_out["pairs"], found.cut_share) == (4, 1, 0.25) and "25.0%" in str(found)
