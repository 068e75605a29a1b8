"""Storage that is damaged, or goes away: it is noticed, and never read as less data."""

import multiprocessing
import os
import shutil
import struct

import pyarrow as pa
import pytest
import tiny
from datasets import Dataset, load_from_disk
from reading import csv_text, read, texts, write

from dpclip import UserError
from dpclip.data.readers import storage
from dpclip.data.units import Pair
from dpclip.encoding.pixels import Decoder, PixelFeed

PNG = tiny.png(tiny.picture(0))


def records_of(folder, names, missing=(), **settings):
    for name in names:
        write(folder / name, PNG)
    rows = [["image", "caption"], *([name, "a"] for name in [*missing, *names])]
    return read(write(folder / "t.csv", csv_text(rows)), **settings).records


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("fault", ["vanished", "emptied", "cut to nothing"])
def test_a_drive_that_goes_away_is_named(tmp_path, fault, absolute):
    drive = tmp_path / "drive"
    names = [f"{drive if absolute else 'drive'}/{i % 7}/{i}.png" for i in range(200)]
    records = records_of(tmp_path, [*names, *(f"local/{i}.png" for i in range(600))]).subset([1, 2])
    records.require_reachable()
    if fault == "cut to nothing":
        for name in names:
            write(tmp_path / name, b"")
    else:
        shutil.rmtree(drive)
    if fault == "emptied":
        drive.mkdir()
    with pytest.raises(UserError, match=r"images in '.*drive' can no longer be read"):
        records.require_reachable()


def test_losing_most_images_is_noticed_and_losing_one_is_not(tmp_path):
    names = [f"{i}/scan.png" for i in range(10)]
    records = records_of(tmp_path, names, missing=[f"never/{i}.png" for i in range(8)])
    for name in names:
        (tmp_path / name).unlink()
        records.require_reachable()
        write(tmp_path / name, PNG)
    for name in names[:6]:
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match="6 of 10 images tried can no longer be read"):
        records.require_reachable()


@pytest.fixture(params=["cache", "save_to_disk"])
def mapped(request, tmp_path, monkeypatch, rows):
    """Records that are mapped from the one `.arrow` file below `tmp_path`."""
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    source = tmp_path / ("a.parquet" if request.param == "cache" else "saved")
    (rows.to_parquet if request.param == "cache" else rows.save_to_disk)(source)
    return read(source, tmp_path / "cache").records


@pytest.mark.parametrize("fault", ["cut", "replaced"])
def test_a_mapped_file_that_changes_is_named(tmp_path, mapped, fault):
    [file] = tmp_path.rglob("*.arrow")
    mapped.require_reachable()
    if fault == "cut":
        os.truncate(file, 100)
    else:
        write(tmp_path / "other", b"other").replace(file)
    with pytest.raises(UserError, match=r"\.arrow', which holds the data's rows, was cut, replaced"):
        mapped.require_reachable()


def test_no_read_touches_a_file_that_was_cut(tmp_path, mapped, rows):
    """In a child, which SIGBUS would kill."""

    def read_on():
        assert [text for [text] in captions] == rows["caption"]
        for use in (lambda: mapped.image(31), lambda: mapped.classes(from_rows_if_unnamed=False)):
            with pytest.raises(UserError, match="was cut"):
                use()

    captions = mapped.captions
    os.truncate(next(tmp_path.rglob("*.arrow")), 100)
    child = multiprocessing.get_context("fork").Process(target=read_on)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_worker_that_meets_a_changed_file_gives_the_plain_message(tmp_path, mapped):
    feed, pairs = PixelFeed(Decoder(mapped, None), workers=1), (Pair(0, 3, "a", 0),)
    write(tmp_path / "other", b"other").replace(next(tmp_path.rglob("*.arrow")))
    with pytest.raises(UserError) as plain:
        mapped.require_reachable()
    feed.expect([pairs])
    with pytest.raises(UserError) as raised:
        feed.take(pairs)
    feed.close()
    assert str(raised.value) == str(plain.value)


def cut_after_a_batch(file):
    with pa.OSFile(str(file)) as stream:
        pa.ipc.open_stream(stream).read_next_batch()
        end = stream.tell()
    os.truncate(file, end)


def flip_a_bit(file):
    write(file, file.read_bytes().replace(b"thing 700", b"thing 701"))


def many_rows():
    return Dataset.from_dict({"image": [PNG] * 1001, "caption": [f"thing {row}" for row in range(1001)]})


@pytest.mark.parametrize("damage", [cut_after_a_batch, flip_a_bit, lambda file: os.truncate(file, 5000)])
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_damaged_copy_in_the_cache_is_made_again(tmp_path, monkeypatch, damage, version):
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    many_rows().to_parquet(tmp_path / "a.parquet")
    wanted = texts(read(tmp_path / "a.parquet", tmp_path / "cache"))
    [file] = tmp_path.glob("cache/*.arrow")
    damage(file.rename(file.with_name(file.name.replace("v3", version))))
    assert texts(read(tmp_path / "a.parquet", tmp_path / "cache")) == wanted and len(wanted) == 1001
    assert list(tmp_path.glob("cache/*.arrow")) == [file]
    monkeypatch.setattr(pa.ipc, "new_stream", lambda *_: pytest.fail("a sound copy was made again"))
    assert len(read(tmp_path / "a.parquet", tmp_path / "cache", label_column="caption", labels=["thing 0"])) == 1


def test_another_process_may_make_the_same_copy(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    rows.to_parquet(tmp_path / "a.parquet")
    first = read(tmp_path / "a.parquet", tmp_path / "cache").records
    shutil.rmtree(tmp_path / "cache")
    read(tmp_path / "a.parquet", tmp_path / "cache")
    first.require_reachable()
    assert first.image(3).tobytes() == tiny.picture(3).tobytes()


def test_a_saved_dataset_that_was_cut_or_points_outside_itself_is_refused(tmp_path):
    many_rows().save_to_disk(tmp_path)
    [file] = tmp_path.glob("*.arrow")
    whole, offsets = file.read_bytes(), struct.pack("<3i", len(PNG), 2 * len(PNG), 3 * len(PNG))
    cut_after_a_batch(file)
    for source in (tmp_path, load_from_disk(tmp_path)):
        with pytest.raises(UserError, match="ends early, so rows are missing"):
            read(source)
    write(file, whole.replace(offsets, struct.pack("<3i", len(PNG), 2 * len(PNG) | 1 << 30, 3 * len(PNG))))
    with pytest.raises(UserError, match="Save it again"):
        read(tmp_path)
