"""Columns, captions and labels, and the rule that a row's unit follows from that row's key alone."""

import json
import socket

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tiny
from datasets import Dataset
from pyarrow import parquet as arrow_parquet
from reading import read

from dpclip import UserError
from dpclip.config.commands import PrototypeConfig
from dpclip.data import labels
from dpclip.data.captions import Captions
from dpclip.data.readers import storage
from dpclip.data.sources import open_source
from dpclip.prototypes.sources import read_sources


def contents(units):
    """Each unit's pixels and captions."""
    found = []
    for unit in range(len(units)):
        pairs = units.all_pairs(unit)
        found.append((units.records.image(pairs[0].row).tobytes(), sorted({pair.caption for pair in pairs})))
    return found


def expected(ids, captions=2):
    return [(tiny.picture(i).tobytes(), [f"view {n} of thing {i}" for n in range(captions)]) for i in ids]


@pytest.fixture
def coco(tmp_path):
    return tiny.save_official_coco(tmp_path / "coco", {"train2017": range(5), "val2017": range(5, 8)})


def test_official_coco_as_a_folder_or_a_file(coco):
    assert contents(read(coco)) == expected(range(5))
    assert contents(read(coco / "annotations/captions_train2017.json")) == expected(range(5))
    assert contents(read(coco / "annotations/captions_val2017.json")) == expected(range(5, 8))
    assert contents(read(coco, split="val")) == expected(range(5, 8))


def test_coco_images_elsewhere_need_the_image_root(coco, tmp_path):
    (coco / "train2017").rename(tmp_path / "photos")
    with pytest.raises(UserError, match=r"Looked for '0\.png' in: .*--image-root"):
        read(coco)
    assert contents(read(coco, image_root=tmp_path / "photos")) == expected(range(5))


def test_karpathy_json_trains_on_train_and_restval(coco):
    entries = [
        {
            "cocoid": i,
            "filepath": "train2017" if i < 5 else "val2017",
            "filename": f"{i}.png",
            "split": split,
            "sentences": [{"raw": f"view {n} of thing {i}"} for n in range(2)],
        }
        for i, split in enumerate(["train", "test", " Train ", "val", "train", "RestVal"])
    ]
    path = coco / "dataset_coco.json"
    path.write_text(json.dumps({"images": entries}), encoding="utf-8-sig")
    assert contents(read(path)) == expected([0, 2, 4, 5])
    assert contents(read(path, split="test")) == expected([1])
    assert open_source(path).held_out_split() == "validation"


def test_coco_editions_are_never_mixed(coco):
    (coco / "annotations/captions_val2017.json").rename(coco / "annotations/captions_val2014.json")
    with pytest.raises(UserError, match="several editions"):
        read(coco)
    assert open_source(coco / "annotations/captions_train2017.json").held_out_split() is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "as JSON"),
        ("[]", "no list of records"),
        ('{"images": [{"id": 1}], "annotations": []}', "has no 'file_name'"),
        ('{"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1}]}', "has no 'caption'"),
        ('{"images": [], "annotations": [{"image_id": 7, "caption": "a"}]}', "image_id 7"),
        ('{"images": [{"id": null, "file_name": "a"}], "annotations": []}', "belongs to no unit"),
        ('{"images": [{"id": NaN, "file_name": "a"}], "annotations": []}', "belongs to no unit"),
        ('{"images": [], "annotations": []}', "no rows"),
        ('{"images": [3]}', "not a COCO captions file"),
    ],
)
def test_malformed_json(tmp_path, text, message):
    (tmp_path / "captions.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "captions.json")


@pytest.mark.parametrize("seed", range(6))
def test_every_layout_of_a_table_gives_the_same_units(tmp_path, seed):
    random = np.random.default_rng(seed)
    form, listed, shards = ("bytes", "struct", "path")[seed % 3], seed % 2, int(random.integers(1, 4))
    rows = []
    for i in range(6):
        tiny.picture(i).save(tmp_path / f"{i}.png")
        data, captions = tiny.png(tiny.picture(i)), [f"view {n} of thing {i}" for n in range(2)]
        for caption in [captions] if listed else captions:
            path = random.choice([f"{i}.png", f"./{i}.png", f".\\{i}.png"])
            image = {"bytes": data, "struct": {"bytes": data, "path": None}, "path": str(path)}[form]
            rows.append({"id": len(rows), " Image": image, "Captions": caption})
    table = pa.Table.from_pylist(rows).take(random.permutation(len(rows)))
    for shard, part in enumerate(np.array_split(np.arange(len(rows)), shards)):
        arrow_parquet.write_table(table.take(part), tmp_path / f"part-{shard}.parquet")
    for source in (tmp_path, str(tmp_path / "part-*.parquet")):
        assert sorted(contents(read(source))) == sorted(expected(range(6)))


def test_the_key_is_the_coco_id_then_the_bytes_and_never_a_bare_id():
    first, second = (tiny.png(tiny.picture(seed)) for seed in (0, 1))

    def count(cells, image_key=None, **columns):
        cells = [{"bytes": data, "path": path} for data, path in cells]
        return len(read(Dataset.from_dict({"image": cells, "caption": ["a", "b"], **columns}), image_key=image_key))

    assert count([(first, "a"), (second, "b")], cocoid=[7, 7]) == 1
    assert count([(first, "a"), (second, "b")], cocoid=[" 7", "7.0"]) == 1
    assert count([(first, "a"), (first, "a")], cocoid=[0, 8]) == 2
    assert count([(first, "a"), (first, "b")]) == 1
    assert count([(first, "a"), (first, "b")], "path") == 2
    for rule in (None, "path"):
        assert count([(first, "a"), (first, "a")], rule) == 1
        assert count([(first, "1.png"), (second, "1.png")], rule) == 2  # embedding drops cats/ and dogs/ from the paths
        assert count([(first, None), (first, None)], rule, id=[0, 1]) == 1
        assert count([(first, None), (second, None)], rule, id=[0, 0]) == 2
    with pytest.raises(UserError, match=r"Row 1 .* 'cocoid'"):
        count([(first, "a"), (second, "b")], cocoid=[7, None])
    with pytest.raises(UserError, match=r"Row 1 .* 'image'"):
        count([(first, "a"), (None, None)])


def test_rows_never_get_the_images_beside_another_file(tmp_path):
    for seed, folder in enumerate([tmp_path / "a", tmp_path / "b"]):
        rows = [{"image": "1.png", "caption": "a", "cocoid": key} for key in (seed, 10 + seed)]
        Dataset.from_list(rows).to_parquet(folder / "train.parquet")
        tiny.picture(seed).save(folder / "1.png")
        assert contents(read(folder)) == [(tiny.picture(seed).tobytes(), ["a"])] * 2
    for source in (tmp_path, str(tmp_path / "*/train.parquet")):
        with pytest.raises(UserError, match="--image-root"):
            read(source)


def test_captions_stay_text_and_blank_ones_leave_an_empty_unit(rows):
    texts = ["NA", "007", None, "  ", "two\nlines"]
    table = rows.select(range(5)).remove_columns("caption")
    units = read(table.add_column("caption", texts))
    drawn = [[pair.caption for pair in units.draw_pairs(unit)] for unit in range(5)]
    assert drawn == [["NA"], ["007"], [], [], ["two\nlines"]]
    assert read(table.add_column("txt", texts)).records.captions[4] == ("two", "lines")


@pytest.mark.parametrize("role", ["train", "splits", "held out", "candidates"])
def test_a_view_that_would_be_ignored_is_refused_by_name(rows, role):
    def use(data):
        sources = {"train": rows, "held out": None, "candidates": None}
        sources |= {"train": datasets.DatasetDict(train=data)} if role == "splits" else {role: data}
        return read_sources(PrototypeConfig(epsilon=1, labels=list(tiny.COLOURS)), *sources.values(), None)

    other = tiny.dataset(8, start=100)
    with pytest.raises(UserError, match=r"with_transform.*\.map\("):
        use(other.with_transform(lambda batch: batch | {"caption": ["redacted"] * len(batch["caption"])}))
    with pytest.raises(UserError, match=r"with_format.*hides 'caption'.*remove_columns"):
        use(other.with_format("numpy", columns=["image", "colour"]))
    for harmless in (other.with_format("numpy"), other.with_format("numpy", ["colour"], output_all_columns=True)):
        assert use(harmless).classes == tuple(tiny.COLOURS)


def test_a_saved_format_that_hides_columns_is_refused_and_the_remedies_work(rows, tmp_path):
    hiding = rows.with_format(columns=["image", "colour"])
    hiding.save_to_disk(tmp_path)
    with pytest.raises(UserError, match="hides 'caption'"):
        read(tmp_path)
    assert read(hiding.remove_columns("caption")).texts[0] == ("a photo of a red.",)
    redacted = rows.with_transform(dict).with_format(None).map(lambda row: {"caption": "redacted"})
    assert set(read(redacted).texts) == {("redacted",)}


@pytest.mark.parametrize("mapped", [False, True])
def test_rows_that_were_filtered_out_or_reordered_stay_so(rows, tmp_path, mapped):
    if mapped:
        rows.save_to_disk(tmp_path)
        rows = datasets.load_from_disk(tmp_path)
    chosen = rows.shuffle(seed=0).filter(lambda colour: colour != 1, input_columns="colour").select([9, 2, 5, 0])
    seeds = [int(caption.split()[-1]) for caption in chosen["caption"]]
    assert contents(read(chosen)) == [(tiny.picture(s).tobytes(), [rows[s]["caption"]]) for s in seeds]
    assert read(chosen).records.classes(from_rows_if_unnamed=False)[1] == [seed % 4 for seed in seeds]


@pytest.mark.parametrize("kind", [pa.string_view(), pa.large_string(), pa.list_(pa.string_view())])
def test_captions_are_the_same_one_by_one_and_together(kind):
    cells = [[text] if pa.types.is_list(kind) else text for text in ("a", None, '["b", "c"]', " d ")]
    column = pa.chunked_array([cells[:1], [], cells[1:]], kind)
    captions = Captions(pa.table({"caption": column, "txt": ["x\ny", "", None, "z"]}), [0, 1, 3, 2])
    expected = [("a", "x", "y"), (), ("d", "z"), ("b", "c")]
    assert list(captions) == [captions[row] for row in range(4)] == expected
    assert captions.take([3, 0, 3]) == [expected[3], expected[0], expected[3]]


def test_captions_that_are_not_utf_8_are_refused_before_training(tmp_path):
    table = pa.table({"image": [tiny.png(tiny.picture(0))], "caption": pa.array([b"caf\xe9"]).view(pa.string())})
    arrow_parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UserError, match="'caption' holds text that is not UTF-8"):
        read(tmp_path)


@pytest.mark.parametrize("mapped", [False, True])
def test_local_parquet_makes_no_request_and_no_stray_copy(tmp_path, monkeypatch, mapped):
    tiny.coco_rows(range(4)).to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    tiny.coco_rows(range(4, 6)).to_parquet(tmp_path / "data/validation-00000-of-00001.parquet")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a network request"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "default")
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0 if mapped else 1 << 30)
    assert contents(read(tmp_path, tmp_path / "cache")) == expected(range(4), captions=3)
    assert {path.name for path in tmp_path.iterdir()} == ({"data", "cache"} if mapped else {"data"})
    if mapped:
        assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
        tiny.coco_rows(range(7, 9)).to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
        assert contents(read(tmp_path, tmp_path / "cache")) == expected(range(7, 9), captions=3)


def test_labels_make_prompts_in_place_of_captions(rows, tmp_path):
    (tmp_path / "templates.txt").write_text("a {} thing\r\n\r\n{c} {and braces}\r\n", encoding="utf-16")
    units = read(rows, label_column="colour", templates=tmp_path / "templates.txt")
    assert contents(units)[1][1] == ["a green thing", "green {and braces}"]
    assert contents(read(rows.remove_columns("caption")))[2][1] == ["a photo of a blue."]
    assert contents(read(rows, label_column="colour", caption_column="caption"))[0][1] == ["red Thing 0"]


def test_training_never_collects_labels_from_the_rows(rows):
    table = rows.select(range(3)).select_columns("image").add_column("label", ["cat", "rare disease", "dog"])
    with pytest.raises(UserError, match="--labels"):
        read(table)
    units = read(table, labels=["dog", "cat"], templates=["{}"])
    assert [[pair.caption for pair in units.draw_pairs(unit)] for unit in range(3)] == [["cat"], [], ["dog"]]
    with pytest.raises(UserError, match="No value in column 'label'"):
        read(table, labels=["Dog"])


def test_named_classes_select_from_or_rename_the_declared_ones():
    declared, values = ("a", "b", "c"), [0, 1, 2, -1, None, 9]
    assert list(map(labels.matcher(("c", "a"), declared), values)) == [1, None, 0, None, None, None]
    assert list(map(labels.matcher(("x", "b", "z"), declared), values)) == [0, 1, 2, None, None, None]
    for ambiguous in (("b", "a", "typo"), ("a", "typo")):
        with pytest.raises(UserError, match="'typo'"):
            list(map(labels.matcher(ambiguous, declared), values))
