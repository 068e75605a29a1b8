"""--join and --on."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Features, Image, Value
from neighbours import BY_PATIENT, png
from reading import as_read, csv_text, json_lines, write, write_xlsx
from reading import keys_and_texts as seen

from dpclip import DPConfig, UserError
from dpclip.data import sources
from dpclip.data.checks import data_refusals
from dpclip.data.splits import read_splits

SCANS = [["study", "image"], [1, "a.png"], [1, "b.png"], [2, "c.png"]]
REPORTS = [["Study", "report", "patient"], [9, "unused", "z"], [2, "two", "y"], [1, "one", "x"]]
JOINED = [("train", "x", "one"), ("train", "x", "one"), ("train", "y", "two")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        write(tmp_path / f"{name}.png", png(name))


def table(name, rows):
    path, frame = Path(name), pd.DataFrame(rows[1:], columns=rows[0])
    if path.suffix == ".xlsx":
        return write_xlsx(path, Sheet=[["A title"], *rows])
    if path.suffix == ".parquet":
        frame.to_parquet(path)
        return path
    return write(path, json_lines(rows) if path.suffix == ".jsonl" else csv_text(rows, ";"))


def joined(data, other, on="study", **flags):
    return seen(table("data.csv", data), join=str(table("other.csv", other)), on=on, **BY_PATIENT | flags)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_either_table_may_be_the_data_in_any_format(suffix):
    scans, reports = (
        str(table(name + suffix, rows)) for name, rows in (("s", SCANS), ("r", REPORTS[:1] + REPORTS[:1:-1]))
    )
    for data, other in ((scans, reports), (reports, scans), (".", reports)):
        assert seen(data, join=other, on="study", **BY_PATIENT) == JOINED


@pytest.mark.parametrize("seed", range(10))
def test_a_join_gives_the_rows_of_two_nested_loops(seed):
    draw = random.Random(seed)
    scans = [[draw.randrange(3), f"{draw.choice('abcd')}.png"] for _ in range(6)]
    reports = [
        [study, f"text {number}", f"p{study}"] for number, study in enumerate([0, 1, 2, *draw.choices(range(5), k=5)])
    ]
    draw.shuffle(reports)
    rows = [[image, text, person] for study, image in scans for own, text, person in reports if own == study]
    flags = {"join": str(table("r.csv", [REPORTS[0], *reports])), "on": "study"}
    whole = table("whole.csv", [["image", "report", "patient"], *rows])
    assert as_read(table("s.csv", [SCANS[0], *scans]), **flags, **BY_PATIENT) == as_read(whole, **BY_PATIENT)


def test_a_key_with_no_match_or_with_several_people_is_named():
    with pytest.raises(UserError, match=r"2 keys in 'study' have no match in 'other.csv', such as '01', ''.*line 5"):
        joined([*SCANS, ["01", "d.png"], ["", "d.png"]], [*REPORTS, ["", "no key", "w"]])
    for flags in ({}, {"accept": "shared-key"}):
        with pytest.raises(UserError, match=r"Two units share (the key '2'|one row, whose key has several people)"):
            joined(SCANS, [*REPORTS, [2, "two", "w"]], **flags)
    with pytest.raises(UserError, match=r"Two units share the key '1' .* line 2 .* line 3 .*--unit-column"):
        joined(SCANS, REPORTS, unit_column=None)


def test_a_public_list_may_be_shared_once_that_is_accepted():
    scans = [["study", "image", "patient"], [1, "a.png", "x"], [1, "b.png", "y"]]
    kinds = [["study", "title"], [1, "chest"]]
    with pytest.raises(UserError, match="--accept shared-key"):
        joined(scans, kinds)
    assert joined(scans, kinds, accept="shared-key") == [("train", "x", "chest"), ("train", "y", "chest")]


def test_one_person_may_be_in_two_splits_but_two_people_share_no_row_across_them():
    scans = [[*row, split] for row, split in zip(SCANS, ["split", "train", "test", "train"], strict=True)]
    assert [row[0] for row in joined([*scans, [9, "d.png", "test"]], REPORTS)].count("held out") == 2
    with pytest.raises(UserError, match="Two units share the key '1'"):
        joined([*scans, [9, "d.png", "test"]], REPORTS, unit_column=None)


def test_a_column_of_both_tables_has_a_role_only_if_they_agree():
    scans = [[*row, *own] for row, own in zip(SCANS, [("patient", "report"), "xa", "xb", "yc"], strict=True)]
    with pytest.raises(UserError, match=r"Both tables have 'report', with 'a' at line 2 .* 'one' at line 4"):
        joined(scans, REPORTS)
    assert joined(scans, REPORTS, caption_column="report (joined)") == JOINED
    assert [row[2] for row in joined(scans, REPORTS, caption_column="report (data)")] == list("abc")
    with pytest.raises(UserError, match="Both tables have 'patient'"):
        joined(scans, [*REPORTS[:3], [1, "one", "w"]], caption_column="report (joined)")


def test_keys_may_be_lists_paths_or_other_columns_and_joins_may_follow_each_other():
    table("texts.jsonl", [["text", "files"], ["first", ["a"]], ["both", ["b", "c"]]])
    table("people.csv", [["id", "patient"], [1, "x"], [2, "y"]])
    flags = {"join": ["texts.jsonl", "people.csv"], "on": ["stem(image)=files", "study=id"], **BY_PATIENT}
    scans = [["image", "study"], ["a.png", 1], ["b.png", 2], ["c.png", 2]]
    assert seen(table("s.csv", scans), **flags) == [("train", "x", "first"), *[("train", "y", "both")] * 2]
    with pytest.raises(UserError, match="Two units share the keys in one cell"):
        seen(table("s.csv", [*scans[:3], ["c.png", 1]]), **flags)


def test_each_listed_image_gets_only_its_own_caption():
    table("s.jsonl", [["images", "patient"], [["a.png", "b.png"], "x"]])
    table("r.csv", [["file", "text"], ["b.png", "of b"], ["a.png", "of a"]])
    records, _ = read_splits(DPConfig(join="r.csv", on="images=file", **BY_PATIENT), "s.jsonl", None, None)
    assert list(zip(records.image_names, records.captions, strict=True)) == [("a.png", ("of a",)), ("b.png", ("of b",))]


@pytest.mark.parametrize("is_data", [True, False])
def test_embedded_images_and_classes_come_through(is_data):
    images = {"key": [b"\1", b"\2"], "picture": [{"bytes": png(name), "path": None} for name in "ab"]}
    Dataset.from_dict(images, Features(key=Value("binary"), picture=Image())).to_parquet("images.parquet")
    kinds = Features(key=Value("binary"), kind=ClassLabel(names=["cat", "dog"]))
    Dataset.from_dict({"key": [b"\2", b"\1"], "kind": [0, 1]}, kinds).to_parquet("kinds.parquet")
    data, other = ["images.parquet", "kinds.parquet"][:: 1 if is_data else -1]
    records, _ = read_splits(DPConfig(join=other, on="key", templates=["{}"]), data, None, None)
    found = {records._image_bytes(row): texts for row, texts in enumerate(records.training_texts()[0])}
    assert found == {png("a"): ("dog",), png("b"): ("cat",)}


def test_a_report_of_many_lines_is_read_but_a_stray_quote_hides_no_row():
    report = "FINDINGS\n\nHowever; L4; 5 mm\nNone"
    assert joined(SCANS, [*REPORTS[:3], [1, report, "x"]])[0] == ("train", "x", report)
    write(Path("r.csv"), 'study,report,patient\n1,one,x\n2,"two,y\n1,more,x\n2,12",y\n')
    with pytest.raises(UserError, match=r"opens in line 3 of 'r.csv' closes in line 5"):
        seen(table("s.csv", SCANS), join="r.csv", on="study", **BY_PATIENT)


def test_a_stray_quote_hides_no_row_that_has_the_same_key_and_another_person():
    write(Path("r.csv"), 'study,report,patient\n1,one,x\n2,"cat,w\n2,two,y\n2,12",w\n')
    with pytest.raises(UserError, match="opens in line 3"):
        seen(table("s.csv", SCANS), join="r.csv", on="study", **BY_PATIENT)


def test_one_records_field_never_takes_the_place_of_a_joined_column():
    write(Path("s.jsonl"), '{"study": 1, "image": "a.png"}\n{"study": 2, "image": "c.png", "Report": "own"}')
    with pytest.raises(UserError, match="Only some rows have 'Report', which the joined table has too"):
        seen("s.jsonl", join=str(table("r.csv", REPORTS)), on="study", **BY_PATIENT)


def test_a_second_sheet_can_be_joined():
    write_xlsx(Path("t.xlsx"), Scans=SCANS, Reports=REPORTS)
    with pytest.raises(UserError, match=r"--split, or in --join as 't\.xlsx#Reports'"):
        seen("t.xlsx", split="Scans", join="t.xlsx", on="study", **BY_PATIENT)
    assert seen("t.xlsx", split="Scans", join="t.xlsx#Reports", on="study", **BY_PATIENT) == JOINED


def test_a_key_that_links_every_row_to_every_other_is_refused_before_the_join():
    with pytest.raises(UserError, match="The key '1' has 300 rows"):
        joined([SCANS[0], *[SCANS[1]] * 300], [REPORTS[0], *[REPORTS[3]] * 300])


def test_held_out_units_that_are_scored_privately_share_no_row_either():
    config = DPConfig(
        join=str(table("r.csv", [row[:2] for row in REPORTS])), on="study", epsilon=8, private_scores=True
    )
    training, held_out = table("s.csv", [SCANS[0], [9, "d.png"]]), table("e.csv", SCANS)
    with pytest.raises(UserError, match="Two units share the key '1'"):
        list(data_refusals(*read_splits(config, training, held_out, None), config, None))


def test_joined_listed_and_excluded_rows_leave_no_copy(tmp_path, monkeypatch):
    posts = [{"study": 1, "meta": {"files": ["a.png", "b.png"]}}, {"study": 2, "meta": {"files": ["c.png", "d.png"]}}]
    Dataset.from_list(posts).save_to_disk("saved")  # beside which `datasets` would cache what is made from it
    flags = {"join": str(table("r.csv", REPORTS)), "on": "study", "image_column": "meta.files", "exclude": "d.png"}
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "default")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))  # so that any use of it fails
    assert seen("saved", **flags, **BY_PATIENT) == JOINED and set(tmp_path.rglob("*")) == before


def test_each_table_may_lack_a_header():
    write(Path("s.tsv"), csv_text(SCANS[1:], "\t")), write(Path("r.tsv"), csv_text(REPORTS[1:], "\t"))
    flags = {"join": "r.tsv", "on": "study", **BY_PATIENT}
    assert seen("s.tsv", columns=[*SCANS[0], "/", *REPORTS[0]], **flags) == JOINED
    assert seen(table("s.csv", SCANS), columns=["id", *REPORTS[0][1:]], **flags | {"on": "study=id"}) == JOINED


def test_other_data_is_joined_only_if_it_has_the_key():
    config = DPConfig(join=str(table("r.csv", REPORTS)), on="study", **BY_PATIENT)
    for rows, text in (([SCANS[0], [9, "d.png"]], "unused"), ([["image", "text"], ["d.png", "own"]], "own")):
        _, held_out = read_splits(config, table("s.csv", SCANS), table("e.csv", rows), None)
        assert list(held_out.captions) == [(text,)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"join": "r.csv"}, "go together"),
        ({"on": "study"}, "go together"),
        ({"join": "none.csv", "on": "study"}, "There is no table none.csv"),
        ({"join": "r.csv", "on": "study=exam"}, "no column 'exam' in 'r.csv'.*'Study'.*--on"),
        ({"join": "r.csv", "on": "exam=study"}, "no column 'exam'.*--on"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    table("r.csv", REPORTS)
    with pytest.raises(UserError, match=message):
        seen(table("s.csv", SCANS), **flags)


def test_a_joined_run_resumes_is_scored_and_publishes_no_table_name(cli, models):
    rows = [[number, f"{number}.png"] for number in range(24)]
    for _, name in rows:
        write(Path(name), png(name))
    table("s.csv", [SCANS[0], *rows])
    reports = [REPORTS[0], *([number, f"<b>text</b> {number}", number // 2] for number in range(24))]
    table("secret-ward.csv", reports)
    write(Path("c.yaml"), "join: secret-ward.csv\non: study\nstrip_html: true\n")
    train = ["train", "--model", models["clip"], "--data", "s.csv", "--config", "c.yaml", "--output", "run"]
    train += [
        "--unit-column",
        "patient",
        "--eval-fraction",
        0.4,
        "--noise-multiplier",
        1,
        "--steps",
        1,
        "--tune",
        "head",
    ]
    assert cli(*train)[0] == cli(*train, "--resume")[0] == 0
    assert json.loads(cli("eval", "retrieval", "--run", "run", "--json")[1])["metrics"]
    assert not any(b"secret-ward" in file.read_bytes() for file in Path("run/model").rglob("*.*"))


def test_the_joined_table_is_read_once_for_all_splits(monkeypatch):
    names, read_table = [], sources.read_table
    monkeypatch.setattr(sources, "read_table", lambda name, *rest: names.append(name) or read_table(name, *rest))
    config = DPConfig(join=str(table("other.csv", REPORTS)), on="study", **BY_PATIENT)
    sides = read_splits(config, table("train.csv", SCANS), table("test.csv", [SCANS[0], [9, "d.png"]]), None)
    assert [side.unit_keys for side in sides] == [["x", "x", "y"], ["z"]] and names == ["other.csv"]
