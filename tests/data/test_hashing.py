"""Hashing and trying the images: processes share it, a resumed run skips it, and no change goes unseen."""

import hashlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from reading import csv_text, write

from dpclip import DPConfig, UserError
from dpclip.data import hashing, keys, row_checks
from dpclip.data.hashing import StartupCache
from dpclip.data.readers import storage
from dpclip.data.splits import read_splits
from dpclip.utils.processes import World

IMAGES = [tiny.png(tiny.picture(number)) for number in range(12)]
ONE_PROCESS = World(torch.device("cpu"))


def table_in(folder, images=IMAGES):
    names = [write(folder / f"{number}.png", data).name for number, data in enumerate(images)]
    return write(folder / "t.csv", csv_text([["image", "caption"], *([name, c] for name in names for c in "ab")]))


def hashes(images):
    return [hashlib.sha256(data).digest() for data in images for _ in "ab"]


@pytest.fixture
def hashed(monkeypatch):
    """The image files that are read for their hash. New files count as settled."""
    names, file_digest = [], hashlib.file_digest

    def counted(stream, kind):
        names.extend([stream.name] if Path(stream.name).stem.isdigit() else [])
        return file_digest(stream, kind)

    monkeypatch.setattr(keys, "SETTLED_NS", 0)
    monkeypatch.setattr(hashlib, "file_digest", counted)
    return names


def started(table, cache, world=ONE_PROCESS):
    notes = StartupCache(cache)
    records, _ = read_splits(DPConfig(), table, None, None, partial(hashing.hash_files, notes=notes, world=world))
    notes.save()
    return records.image_digests()


def in_processes(tables, cache):
    """Threads stand in for them."""
    meeting, given = threading.Barrier(len(tables), timeout=30), [None] * len(tables)

    class Threads(World):
        def gather(self, rows):
            given[self.rank] = rows
            meeting.wait()
            everyones = torch.cat(given)
            meeting.wait()
            return everyones

    worlds = [Threads(torch.device("cpu"), rank, len(tables)) for rank in range(len(tables))]
    with ThreadPoolExecutor(len(tables)) as threads:
        return list(threads.map(started, tables, [cache] * len(tables), worlds))


def test_processes_share_the_files_that_they_both_see_and_no_others(tmp_path, hashed, monkeypatch):
    monkeypatch.setattr(hashing, "_FILES_A_ROUND", 5)
    others = IMAGES[3::-1]
    here, there = table_in(tmp_path / "here"), table_in(tmp_path / "there", others)
    assert in_processes([here, there, here, here], None) == [hashes(x) for x in (IMAGES, others, IMAGES, IMAGES)]
    assert len(hashed) == len(set(hashed)) == len(IMAGES) + len(others)


def test_each_machine_reads_its_own_files(tmp_path, hashed, monkeypatch):
    monkeypatch.setattr(hashing.socket, "gethostname", lambda: str(threading.get_ident()))
    assert in_processes([table_in(tmp_path)] * 2, None) == [hashes(IMAGES)] * 2 and len(hashed) == 2 * len(IMAGES)


def test_a_change_is_seen_though_its_size_and_time_are_the_same(tmp_path, hashed):
    table, file, changed = table_in(tmp_path), tmp_path / "5.png", [*IMAGES]
    assert started(table, tmp_path / "cache") == started(table, tmp_path / "cache") and len(hashed) == len(IMAGES)
    times, changed[5] = file.stat(), IMAGES[5][:-1] + b"x"
    os.utime(write(file, changed[5]), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert started(table, tmp_path / "cache") == hashes(changed) and hashed[len(IMAGES) :] == [str(file)]


@pytest.mark.parametrize("fault", ["new files", "damaged note"])
def test_what_cannot_be_trusted_is_hashed_again(tmp_path, hashed, monkeypatch, fault):
    monkeypatch.setattr(keys, "SETTLED_NS", 10**12 if fault == "new files" else 0)
    started(table := table_in(tmp_path), tmp_path / "cache")
    [note] = tmp_path.glob("cache/notes-v1/*")
    if fault == "damaged note":
        write(note, note.read_bytes().replace(hashes(IMAGES)[0], bytes(32)))
    assert started(table, tmp_path / "cache") == hashes(IMAGES) and len(hashed) == 2 * len(IMAGES)


def test_a_resumed_run_tries_only_the_unreadable_images(trainer, stop, tmp_path, hashed, monkeypatch, caplog):
    forecasts = []
    monkeypatch.setattr("dpclip.training.trainer.announce_cpu_time", lambda *given: forecasts.append(given))
    settings = {"train": table_in(tmp_path / "data", [*IMAGES, b"broken"]), "steps": 3}
    run = stop(1, signal.SIGTERM, **settings)
    assert len(hashed) == len(IMAGES) + 1 and len(forecasts) == 1
    write(tmp_path / "data/3.png", IMAGES[4])
    with pytest.raises(UserError, match="the images of --data"):
        trainer(output=run, resume=True, **settings)
    write(tmp_path / "data/3.png", IMAGES[3])
    hashed.clear(), caplog.clear()
    resumed, tried, find_unreadable = trainer(output=run, resume=True, **settings), [], row_checks.find_unreadable
    monkeypatch.setattr(
        row_checks, "find_unreadable", lambda *x, **flags: tried.extend(x[1]) or find_unreadable(*x, **flags)
    )
    resumed.train()
    assert hashed == [str(tmp_path / "data/3.png")] and tried == [2 * len(IMAGES)]
    assert "1 of 13 images are unreadable" in caplog.text and not list(run.glob("private/cache-*"))
    assert len(forecasts) == 1  # nor is the whole run forecast again


def test_a_resumed_run_finds_its_copy_of_the_data(trainer, stop, parquet, monkeypatch):
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    run = stop(1, signal.SIGTERM, train=parquet)
    trainer(output=run, resume=True, train=parquet)._folder.remove_scratch()  # as when the process ends
    monkeypatch.setattr(storage.Packer, "__init__", lambda *_: pytest.fail("the data was copied again"))
    assert len(trainer(output=run, resume=True, train=parquet)._engine.units) == 32


def test_all_that_a_run_caches_goes_to_its_own_part_of_a_shared_folder(tmp_path, hashed):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o775)
    started(table_in(tmp_path), shared)
    assert list(shared.iterdir()) == [own := DPConfig(cache_dir=shared).cache_folder]
    assert (shared.stat().st_mode & 0o777, own.stat().st_mode & 0o777) == (0o775, 0o700)
