"""A table's images are kept once each, once for all processes, and are read as the source has them."""

import hashlib
import multiprocessing
import os
import pickle

import pandas as pd
import pyarrow as pa
import pytest
import tiny
from datasets import Dataset
from pyarrow import parquet
from reading import as_read, read, seen, write, write_tar

from dpclip import UserError
from dpclip.data import packing
from dpclip.data.readers import storage, text

IMAGES = [tiny.png(tiny.picture(number)) + bytes([number]) * 50_000 for number in range(6)]
ORDER = [*range(6), *(number for number in range(6) for _ in range(4))]  # repeats lie apart, and together


@pytest.fixture(autouse=True)
def any_size_is_cached(monkeypatch):
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)


def repeating(folder, form="parquet"):
    if form == "tar":
        files = (((f"{row}.png", IMAGES[number]), (f"{row}.txt", b"a")) for row, number in enumerate(ORDER))
        return write_tar(folder / "a.tar", [file for sample in files for file in sample])
    rows = pa.table({"image": [IMAGES[number] for number in ORDER], "caption": ["a"] * len(ORDER)})
    parquet.write_table(rows, folder / "a.parquet", row_group_size=7)
    return folder / "a.parquet"


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("form", ["parquet", "tar"])
def test_each_distinct_image_is_kept_once(tmp_path, form):
    records = read(repeating(tmp_path, form), tmp_path / "cache").records
    assert 1 <= bytes_in(tmp_path / "cache") / sum(map(len, IMAGES)) <= 1.2
    assert records.image_digests() == [hashlib.sha256(IMAGES[number]).digest() for number in ORDER]
    in_a_worker = pickle.loads(pickle.dumps(records.table.pack))
    assert in_a_worker == records.table.pack and len(pickle.dumps(in_a_worker)) < 1000
    assert [records.image(row).tobytes() for row in range(30)] == [tiny.picture(number).tobytes() for number in ORDER]


def test_of_several_processes_one_makes_the_copy(tmp_path, monkeypatch):
    source, context, start = repeating(tmp_path), multiprocessing.get_context("fork"), packing.Packer.__init__
    together, copies = context.Barrier(4), context.Value("i")

    def counted(*arguments):
        with copies.get_lock():
            copies.value += 1
        start(*arguments)

    def use():
        together.wait()
        assert read(source, tmp_path / "cache").records.image(29).tobytes() == tiny.picture(5).tobytes()

    monkeypatch.setattr(packing.Packer, "__init__", counted)
    processes = [context.Process(target=use) for _ in range(4)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert [process.exitcode for process in processes] == [0] * 4 and copies.value == 1


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
@pytest.mark.parametrize("cache", [None, "cache"])
def test_packed_cells_are_read_as_unpacked_ones(tmp_path, kind, cache):
    """Keys may be bytes too, and must not become references."""
    write(tmp_path / "file.png", IMAGES[3])
    cells = [{"bytes": data, "path": "a.png"} for data in IMAGES[:3]]
    cells += [{"path": str(tmp_path / "file.png")}, {"bytes": b"", "path": "none.png"}, None, cells[0]]
    images = pa.array(cells, pa.struct({"path": pa.string(), "bytes": kind}))
    table = pa.table({"image": images, "caption": list("abcdefg"), "who": [b"%d" % (i // 2) * 60 for i in range(7)]})
    parquet.write_table(table, tmp_path / "a.parquet")
    for look in (as_read, lambda *given, **flags: seen(read(*given, **flags))):
        packed = look(tmp_path / "a.parquet", cache and tmp_path / cache, unit_column="who")
        assert packed == look(Dataset(table), unit_column="who")


def test_files_may_each_have_their_own_categories(tmp_path):
    for part in "ab":
        people = pd.Categorical([f"{part}{number}" for number in range(100)])
        frame = pd.DataFrame({"image": [IMAGES[0]] * 100, "caption": "a", "who": people})
        frame.to_parquet(tmp_path / f"data-{part}.parquet")
    assert len(read(str(tmp_path / "data-*.parquet"), tmp_path / "cache", unit_column="who")) == 200


def one_value_repeated(path, column, value, rows):
    """As the footer has it, the file unpacks to little more than one value."""
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * rows, pa.int32()), [value])
    table = pa.table({"image": [IMAGES[0][:-50_000]] * rows, "caption": ["a"] * rows} | {column: cells})
    parquet.write_table(table, path, store_schema=False)
    return path


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_small_file_that_repeats_one_image_stays_small(tmp_path, cache):
    source = one_value_repeated(tmp_path / "a.parquet", "image", image := IMAGES[0] + os.urandom(130_000), 2000)
    before = pa.total_allocated_bytes()
    records = read(source, cache and tmp_path / cache).records
    assert records.image_digests() == [hashlib.sha256(image).digest()] * 2000
    assert pa.total_allocated_bytes() - before < 1 << 20 and bytes_in(tmp_path) < 1 << 20
    assert cache or records.table.pack.contents == image


def test_a_repeated_text_is_held_to_the_limit_on_expansion(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_EXPANSION_ALLOWED_ANYWAY", 1 << 20)
    source = one_value_repeated(tmp_path / "a.parquet", "caption", os.urandom(5000).hex(), 2000)
    with pytest.raises(UserError, match="expands to more than the limit of 100 times"):
        read(source, tmp_path / "cache")
    assert bytes_in(tmp_path / "cache") == 0


def test_kept_images_are_read_again_only_if_they_were_touched(tmp_path, monkeypatch):
    source, checked, checksum = repeating(tmp_path), [], storage._checksum
    records = read(source, tmp_path / "cache").records
    [pack] = tmp_path.glob("cache/*.pack")
    whole, times = pack.read_bytes(), pack.stat()
    monkeypatch.setattr(storage, "_checksum", lambda file: checked.append(file) or checksum(file))
    read(source, tmp_path / "cache")
    assert checked and pack not in checked
    write(pack, bytes(len(whole)))
    with pytest.raises(UserError, match=r"\.pack', which holds the data's rows, was cut, replaced"):
        records.image(0)
    os.utime(pack, ns=(times.st_atime_ns, times.st_mtime_ns))
    read(source, tmp_path / "cache")
    assert pack.read_bytes() == whole


@pytest.mark.parametrize("mode", [0o755, 0o1777, 0o2770])
def test_a_shared_cache_folder_keeps_its_mode_and_shows_nothing(tmp_path, mode):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(mode)
    read(repeating(tmp_path), shared)
    [own] = shared.iterdir()
    assert shared.stat().st_mode & 0o7777 == mode and own.stat().st_mode & 0o777 == 0o700 and bytes_in(own)
