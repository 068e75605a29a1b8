"""A download from the Hub that is cut goes on from that byte, and gives the same copy."""

import gc
import hashlib
import multiprocessing
import os
import signal

import loopback_hub
import model_hub
import pytest
import torch
from datasets import Dataset
from filelock import FileLock
from huggingface_hub import HfFileSystem

from dpclip import UserError
from dpclip.data.readers import downloads, hub
from dpclip.runs.folder import RunFolder
from dpclip.utils.hub import has_cut_download
from dpclip.utils.processes import World

IMAGES = [hashlib.shake_128(bytes([number])).digest(20_000) for number in range(12)]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Four files, each with an image of the one before, behind a link that counts and may be cut."""
    for place in range(4):
        images = IMAGES[max(0, 3 * place - 1) : 3 * place + 3]
        rows = Dataset.from_list([{"image": {"bytes": x, "path": "a"}, "caption": c} for x in images for c in "ab"])
        rows.to_parquet(tmp_path / f"repo/{place}.parquet", batch_size=1)
    link = loopback_hub.Link()
    link.total = sum(file.stat().st_size for file in tmp_path.glob("repo/*"))

    def read(cache="cache", files=4):
        urls = [f"hf://datasets/hub/a@{loopback_hub.COMMIT}/{place}.parquet" for place in range(files)]
        hub._read_parquet(
            "hub/a", hub._Listing({"train": urls}, rows.features.to_dict(), True), "train", tmp_path / cache
        )
        kept = {path.name: path for path in (tmp_path / cache).iterdir()}
        return {name: path.read_bytes() for name, path in kept.items() if path.suffix not in (".lock", ".checksum")}

    monkeypatch.setattr(downloads, "sleep", lambda seconds: None)
    with (
        model_hub.standing_in(monkeypatch, tmp_path),
        loopback_hub.serving("hub/a", tmp_path / "repo", link) as endpoint,
    ):
        monkeypatch.setattr(
            downloads, "HfFileSystem", lambda: HfFileSystem(endpoint=endpoint, skip_instance_cache=True)
        )
        whole = read("uncut")
        assert link.sent == link.total and b"".join(IMAGES) in whole.values()
        link.sent, link.cut_at = 0, int(0.6 * link.total)
        yield link, read, whole


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_dropped_connection_is_taken_up_again(served, has_ranges):
    link, read, whole = served
    link.has_ranges = has_ranges
    assert read() == whole
    assert link.sent == link.total if has_ranges else link.total < link.sent < 1.25 * link.total


def cut_for_good(link, read):
    link.stays_down = True
    with pytest.raises(UserError, match=r"was cut.*repeat the command"):
        read()
    link.cut_at = None


def test_the_next_command_fetches_only_the_rest(served, tmp_path):
    link, read, whole = served
    cut_for_good(link, read)
    assert has_cut_download(tmp_path / "cache") and len([*tmp_path.glob("cache/*/*.download")]) == 1
    assert read() == whole and link.sent == link.total and not has_cut_download(tmp_path / "cache")


def test_so_it_does_in_the_folder_of_a_run(served, tmp_path):
    link, read, whole = served

    first = RunFolder.checked(str(tmp_path / "run"), World(torch.device("cpu")))
    cut_for_good(link, lambda: read(first.scratch))
    with FileLock(next(first.scratch.glob("*.lock"))):  # another process of that run has its turn
        first.remove_scratch()
    second = RunFolder.checked(str(tmp_path / "run"), World(torch.device("cpu")))
    assert read(second.scratch) == whole and link.sent == link.total
    first.remove_scratch()  # a notebook keeps a failed trainer until its next error
    assert second.scratch.exists()
    second.remove_scratch()
    assert not (tmp_path / "run").exists()


def test_so_it_does_after_a_kill(served, tmp_path):
    link, read, whole = served
    process, seen = multiprocessing.get_context("fork").Process(target=read), []

    def kill():
        seen.append(has_cut_download(tmp_path / "cache"))
        os.kill(process.pid, signal.SIGKILL)

    link.at_cut = kill
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and seen == [False] and has_cut_download(tmp_path / "cache")
    assert read() == whole and link.sent < 1.15 * link.total  # what was on its way is lost


@pytest.mark.parametrize(("damaged", "most"), [("images", 1.45), ("1.arrow", 1.35), ("2.download", 1.3)])
def test_what_was_damaged_meanwhile_is_fetched_again(served, tmp_path, damaged, most):
    link, read, whole = served
    cut_for_good(link, read)
    [file] = tmp_path.glob(f"cache/*/{damaged}")
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert read() == whole and link.total < link.sent < most * link.total


@pytest.mark.parametrize("name", ["in-lfs.parquet", "in-git.gpq"])
def test_pieces_of_two_versions_never_make_one_file(tmp_path, monkeypatch, name):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / name).write_bytes(IMAGES[0])
    address, copy = f"hf://datasets/hub/a/{name}", tmp_path / "copy"
    link = loopback_hub.Link(cut_at=5000)
    with (
        model_hub.standing_in(monkeypatch, tmp_path),
        loopback_hub.serving("hub/a", tmp_path / "repo", link) as endpoint,
    ):
        monkeypatch.setattr(downloads, "HfFileSystem", lambda: HfFileSystem(endpoint=endpoint))
        assert downloads.fetch(address, copy).read_bytes() == IMAGES[0] and link.sent == len(IMAGES[0])
        copy.write_bytes(IMAGES[1][:5000])
        assert downloads.fetch(address, copy).read_bytes() == IMAGES[0]
        copy.unlink()
        link.cut_at, carry = link.sent + 5000, link.carry
        link.carry = lambda body, stream: carry(IMAGES[1] if link.cut_at else body, stream)
        with pytest.raises(UserError, match="does not match its checksum"):
            downloads.fetch(address, copy)
        assert not copy.exists()


def test_a_new_commit_removes_the_cut_download_of_the_old_one(served, tmp_path):
    link, read, _ = served
    cut_for_good(link, read)
    gc.collect()
    assert len(read(files=3)) == 3 and not has_cut_download(tmp_path / "cache")
