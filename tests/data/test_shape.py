"""One odd record or file never changes a source's kind, its columns or its splits."""

import json

import pytest
from neighbours import png
from reading import as_read, as_scored, csv_text, write, write_tar, write_xlsx

from dpclip import UserError


def records(folder, *names, **fields):
    for name in names:
        write(folder / f"{name}.png", png(name))
    return [{"image": f"{name}.png", "caption": name} | fields for name in names]


def table(path, rows):
    return write(path, csv_text([list(rows[0]), *(row.values() for row in rows)]))


def captions(rows, side="train"):
    return "".join(text for own, _, _, texts in rows if own == side for text in texts)


@pytest.mark.parametrize("odd", [{"status": {"code": 200}}, {"Status": "success"}, {"status": [["success"]]}])
def test_one_records_status_hides_no_failed_download(tmp_path, odd):
    rows = records(tmp_path, "z", **odd) + records(tmp_path, *"abc", status="success")
    rows += records(tmp_path, "d", status="failed_to_download")
    assert captions(as_read(write(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows))))) == "zabc"


def test_each_json_file_is_read_in_its_own_form(tmp_path):
    *singles, listed, indented = records(tmp_path, *"abcde")
    for record in singles:
        write(tmp_path / f"{record['caption']}.json", json.dumps(record))
    write(tmp_path / "d.json", json.dumps([listed]))
    assert captions(as_read(str(tmp_path / "*.json"))) == "abcd"
    write(tmp_path / "e.json", json.dumps(indented, indent=1))
    with pytest.raises(UserError, match=r"e\.json' has no list of records"):
        as_read(str(tmp_path / "*.json"))


def test_one_class_index_never_takes_the_place_of_a_shards_captions(tmp_path):
    write(tmp_path / "classnames.txt", "cat")
    files = [x for n in "abc" for x in ((f"{n}.png", png(n)), (f"{n}.json", json.dumps({"title": n}).encode()))]
    assert captions(as_read(write_tar(tmp_path / "0.tar", files))) == "abc"
    shard = write_tar(tmp_path / "0.tar", [*files, ("d.png", png("d")), ("d.cls", b"0")])
    with pytest.raises(UserError, match=r"Only some rows have 'cls', and 'title'.*--caption-column"):
        as_read(shard)
    assert captions(as_read(shard, caption_column="title")) == "abc"


def test_one_row_marked_val_never_takes_the_place_of_the_test_rows(tmp_path):
    rows = records(tmp_path, *"ab", split="train") + records(tmp_path, *"cd", split="test")
    assert captions(as_read(table(tmp_path / "t.csv", rows)), "held out") == "cd"
    rows += records(tmp_path, "e", split="val") * 100  # more rows than are tried first
    for read in (as_read, as_scored):
        with pytest.raises(UserError, match=r"'validation' is a single unit, at line 6.*'test'.*--eval-split"):
            read(table(tmp_path / "t.csv", rows))
    assert captions(as_read(tmp_path / "t.csv", eval_split="test"), "held out") == "cd"
    assert captions(as_read(tmp_path / "t.csv", eval_split="val"), "held out") == "e" * 100
    rows += records(tmp_path, "f", split="val")
    assert captions(as_read(table(tmp_path / "t.csv", rows)), "held out") == "e" * 100 + "f"


def test_a_fault_in_the_test_rows_does_not_hide_them(tmp_path):
    rows = records(tmp_path, *"ab", split="train") + records(tmp_path, *"cd", split="test")
    rows += [*records(tmp_path, "e", split="val"), {"image": "", "caption": "e", "split": "test"}]
    with pytest.raises(UserError, match="'validation' is a single unit"):
        as_read(table(tmp_path / "t.csv", rows))


def test_one_file_never_takes_the_place_of_a_columns_splits(tmp_path):
    table(tmp_path / "train.csv", records(tmp_path, *"ab", split="train") + records(tmp_path, *"cd", split="val"))
    table(tmp_path / "extra.csv", records(tmp_path, "e"))
    assert captions(as_read(tmp_path), "held out") == "cd"
    (tmp_path / "extra.csv").rename(tmp_path / "test.csv")
    with pytest.raises(UserError, match=r"'test' is a single unit.*the rows marked 'validation'"):
        as_read(tmp_path)


def test_a_second_file_never_joins_the_splits_of_a_scored_table(tmp_path):
    table(tmp_path / "test.csv", records(tmp_path, *"ab", split="train") + records(tmp_path, *"cd", split="test"))
    assert captions(as_scored(tmp_path), "scored") == "cd"
    table(tmp_path / "train.csv", records(tmp_path, "e"))
    with pytest.raises(UserError, match=r"'test' has rows of 'test', 'train'.*--split-column none"):
        as_scored(tmp_path)
    assert captions(as_scored(tmp_path, split_column="none"), "scored") == "abcd"


def test_a_second_workbook_never_hides_a_held_out_sheet(tmp_path):
    def sheet(*names):
        return [["image", "caption"], *(record.values() for record in records(tmp_path, *names))]

    write_xlsx(tmp_path / "1.xlsx", Train=sheet(*"ab"), Test=sheet(*"cd"))
    assert captions(as_read(str(tmp_path / "*.xlsx")), "held out") == "cd"
    write_xlsx(tmp_path / "2.xlsx", Train=sheet("e"))
    with pytest.raises(UserError, match=r"has the sheet 'Test'.*read alone"):
        as_read(str(tmp_path / "*.xlsx"))


def test_a_table_in_a_second_folder_never_loses_the_images_below_the_first(tmp_path):
    table(tmp_path / "a/t.csv", records(tmp_path / "a/images", "a"))
    assert as_read(str(tmp_path / "*/t.csv"))[0][2]
    table(tmp_path / "b/t.csv", [row | {"image": tmp_path / row["image"]} for row in records(tmp_path, *"bcd")])
    with pytest.raises(UserError, match="the tables are in several folders"):
        as_read(str(tmp_path / "*/t.csv"))
