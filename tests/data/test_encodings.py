"""Text is UTF-8, or what a byte-order mark or --encoding says. Anything else is refused with its line."""

import json

import pytest
from neighbours import png
from reading import as_read, write, write_tar
from releases import refusal

from dpclip import UserError

# In GBK, the first of these is also valid UTF-8, so a guess reads it by what else is on its line.
PEOPLE = ["一", "张三", "李四"]
RECORDS = [
    {"image": f"{number}.png", "caption": caption, "patient": person}
    for number, (person, caption) in enumerate((person, caption) for person in PEOPLE for caption in ("scan", "胸片"))
]
PLAIN = {"image": "9.png", "caption": "scan", "patient": "plain"}


def lines(records, **options):
    return "\n".join(json.dumps(record, ensure_ascii=False, **options) for record in records)


def coco(records):
    images = [{"id": n, "file_name": x["image"], "patient": x["patient"]} for n, x in enumerate(records)]
    notes = [{"image_id": n, "caption": x["caption"]} for n, x in enumerate(records)]
    return json.dumps({"images": images, "annotations": notes}, ensure_ascii=False).replace("}, ", "},\n")


FORMS = {
    "t.csv": lambda records: "\r\n".join(",".join(row) for row in [PLAIN, *(x.values() for x in records)]),
    "t.jsonl": lambda records: "\n" + lines(records),
    "t.json": lambda records: "[\n" + lines(records).replace("\n", ",\n") + "]",
    "coco.json": lambda records: "\n" + coco(records),
}


@pytest.fixture
def folder(tmp_path):
    for record in [PLAIN, *RECORDS]:
        write(tmp_path / record["image"], png(record["image"]))
    return tmp_path


def people_and_texts(source, **flags):
    return [(key, text) for _, key, _, (text,) in as_read(source, unit_column="patient", **flags)]


def wanted(records):
    return [(record["patient"], record["caption"]) for record in records]


@pytest.mark.parametrize("name", FORMS)
def test_a_code_page_is_refused_at_its_line_until_it_is_named(folder, name):
    records = [PLAIN] * 3000 + RECORDS[2:] + RECORDS[:2]  # past the decoder's first buffer
    path = write(folder / name, FORMS[name](records).encode("gbk"))
    with pytest.raises(UserError, match=r"Line 3002 of .* is not text in utf-8\..*--encoding"):
        people_and_texts(path)
    assert people_and_texts(path, encoding="gbk") == wanted(records)
    with pytest.raises(UserError, match=r"Line 3002 of .* is not text in ascii"):
        people_and_texts(path, encoding="ascii")


@pytest.mark.parametrize("name", FORMS)
def test_only_a_byte_order_mark_or_the_flag_says_that_text_is_utf_16(folder, name):
    text = FORMS[name](RECORDS)
    path = write(folder / name, text.encode("utf-16-le"))
    for flags in ({}, {"encoding": "utf-16"}):
        with pytest.raises(UserError, match=r"Line \d of .*--encoding"):
            people_and_texts(path, **flags)
    assert people_and_texts(path, encoding="utf-16-le") == wanted(RECORDS)
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert people_and_texts(write(path, text.encode(marked)), encoding="gbk") == wanted(RECORDS)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("caption", ["cat", "cats"])
def test_rows_in_another_encoding_never_join_a_row_of_utf_16(folder, caption, ending):
    """One of the lengths is odd, which shifts every byte up to the second such row."""
    texts = ["上不本，上", "ਇੱਕ “ਬਿੱਲੀ”। ਘਰ", "એક બિલાડી…ઘર"]
    rows = [f"{text},{n}.png,{n}{ending}".encode("utf-16-le") for n, text in enumerate(texts)]
    header, foreign = f"caption,image,patient{ending}".encode("utf-16"), f"{caption},9.png,9{ending}".encode()
    clean = write(folder / "t.csv", header + b"".join(rows))
    assert people_and_texts(clean) == [(str(n), text) for n, text in enumerate(texts)]
    for middle in ([foreign, foreign, rows[1]], [foreign, rows[1], foreign]):
        with pytest.raises(UserError, match=r"Line 3 of .* is not text in utf-16"):
            people_and_texts(write(folder / "t.csv", b"".join([header, rows[0], *middle, rows[2]])))


def test_files_beside_images_and_lists_of_classes_are_not_guessed_at(tmp_path):
    files = [("1.png", png("1")), ("1.txt", "one\ncafé".encode("cp1252"))]
    for name, data in files:
        write(tmp_path / "beside" / name, data)
    for source in (tmp_path / "beside", write_tar(tmp_path / "0.tar", files)):
        with pytest.raises(UserError, match=r"Line 2 of .*1\.txt.*--encoding"):
            as_read(source)
        assert as_read(source, encoding="cp1252")[0][3] == ("one", "café")
    with pytest.raises(UserError, match=r"--labels.*Line 2 of .*Save the whole file as UTF-8"):
        as_read(source, encoding="cp1252", labels=str(tmp_path / "beside/1.txt"))


def test_a_run_on_a_guessed_code_page_resumes_once_that_is_named(cli, models, folder):
    text = FORMS["t.csv"]([record | {"caption": "café", "patient": f"Zoë {n}"} for n, record in enumerate(RECORDS)])
    table = write(folder / "t.csv", text)  # the text that a guess gave
    train = [
        "train",
        "--model",
        models["clip"],
        "--data",
        table,
        "--unit-column",
        "patient",
        "--output",
        folder / "run",
    ]
    train += ["--noise-multiplier", 1, "--declared-units", 6, "--batch-size", 2, "--steps", 1]
    assert cli(*train)[0] == 0
    write(table, text.encode("cp1252"))
    assert "--encoding" in refusal(cli(*train, "--resume"))
    assert cli(*train, "--resume", "--encoding", "cp1252")[0] == 0
