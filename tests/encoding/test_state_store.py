"""The cache's file: whatever happens to it, a key gives its own matrix or none."""

import multiprocessing
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from dpclip.encoding.cache import StateStore


def matrices_of(seed, count=12):
    random = np.random.default_rng(seed)
    shapes = [(random.integers(1, 9), 200) for _ in range(count)]
    return {random.bytes(32): torch.tensor(random.normal(size=shape)).float() for shape in shapes}


def assert_holds(store, matrices):
    torch.testing.assert_close(store.get(list(matrices)), matrices, rtol=0, atol=0)


def test_entries_come_back_in_any_number_and_order(tmp_path):
    matrices = {number.to_bytes(32): torch.full((1, 3), float(number)) for number in range(2000)}
    StateStore(tmp_path, "test").put(matrices)
    store, keys = StateStore(tmp_path, "test"), [*reversed(matrices), bytes(32)]
    for _ in ("from the disk", "from memory"):
        assert store.lacking([*keys, b"other"]) == {b"other"} and store.stacked([*keys, b"other"]) is None
        assert torch.equal(store.stacked(keys), torch.cat([matrices[key] for key in keys]))
    assert store.entries == 2000


def test_reading_makes_no_file(tmp_path):
    store = StateStore(tmp_path / "cache", "test")
    assert (store.entries, store.get([b"key"]), store.lacking([b"key"])) == (0, {}, {b"key"})
    assert not any(tmp_path.iterdir())


def test_a_damaged_file_gives_the_right_matrix_or_none(tmp_path):
    matrices, random = matrices_of(0), np.random.default_rng(0)
    StateStore(tmp_path, "test").put(matrices)
    [file] = tmp_path.rglob("*.sqlite")
    whole, counts = file.read_bytes(), set()
    # The headers of the file and of its first pages, the schema, and any other place.
    places = [*range(120), *range(16200, 16420), *range(32768, 32800), *random.integers(len(whole), size=200)]
    for place in places:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << random.integers(8)
        for data in (flipped, whole[:place]):
            file.write_bytes(data)
            store = StateStore(tmp_path, "test")
            found = store.get(list(matrices))
            assert all(torch.equal(state, matrices[key]) for key, state in found.items())
            store.put({key: matrices[key] for key in matrices.keys() - found.keys()})
            counts.add(len(found))
    assert {0, 11, 12} <= counts


@pytest.mark.parametrize("harm", ["a changed value", "a cut file", "a deleted folder"])
def test_what_was_lost_is_stored_again(tmp_path, caplog, harm):
    matrices, store = matrices_of(0), StateStore(tmp_path, "a name?#%20")
    store.put(matrices)
    [file] = tmp_path.rglob("*.sqlite")
    if harm == "a changed value":
        first = next(iter(matrices.values())).numpy().tobytes()[:16]
        file.write_bytes(file.read_bytes().replace(first, bytes(16)))
    elif harm == "a cut file":
        file.write_bytes(file.read_bytes()[:100])
    else:
        shutil.rmtree(file.parent)
    lost = matrices.keys() - store.get(list(matrices)).keys()
    assert len(lost) == (1 if harm == "a changed value" else 12) and ("damaged" in caplog.text) == ("cut" in harm)
    store.put({key: matrices[key] for key in lost})
    assert_holds(StateStore(tmp_path, "a name?#%20"), matrices)


def write_one_by_one(folder, seed):
    store = StateStore(folder, "test")
    for key, matrix in (matrices_of(seed, 30) | matrices_of(9)).items():
        store.put({key: matrix})
        assert store.is_growing and key in store.get([key])


def test_processes_write_and_read_at_once(tmp_path):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_one_by_one, args=(tmp_path, seed)) for seed in range(3)]
    for writer in writers:
        writer.start()
    for seed, writer in enumerate(writers):
        writer.join()
        assert writer.exitcode == 0
        assert_holds(StateStore(tmp_path, "test"), matrices_of(seed, 30))


def test_a_process_that_keeps_the_lock_is_waited_for_once(tmp_path, monkeypatch, caplog):
    def connect(real, address, seconds, **options):
        waits.append(seconds)
        return real(address, 0, **options)

    matrices, store, waits = matrices_of(0), StateStore(tmp_path, "test"), []
    store.put(matrices)
    with closing(sqlite3.connect(next(tmp_path.rglob("*.sqlite")))) as other:
        other.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(sqlite3, "connect", partial(connect, sqlite3.connect))
        assert not store.get(list(matrices))
        store.put(matrices)
    assert waits == [60, 0] and "stops growing" in caplog.text
    assert_holds(store, matrices)


def test_the_limit_is_for_all_the_stores_of_a_folder(tmp_path, caplog):
    stores = [StateStore(tmp_path, name, limit=5e6) for name in "ab"]
    for number in range(8):
        stores[number % 2].put({bytes([number]): torch.ones(300, 1000)})
    assert [store.entries for store in stores] == [2, 2]
    assert "stops growing" in caplog.text and not any(store.is_growing for store in stores)
