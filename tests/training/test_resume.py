"""Crashes, signals and full disks: the ledger never falls behind, and a run goes on from where it was."""

import errno
import json
import os
import shutil
import signal
import time
from contextlib import suppress

import launching
import numpy as np
import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file

from dpclip import UserError
from dpclip.privacy import mechanism
from dpclip.privacy.plan import GroupPlan
from dpclip.utils import tensor_files


def charged(run):
    ledger = run / "private/ledger.json"
    return sum(event["steps"] for event in json.loads(ledger.read_text())["events"]) if ledger.exists() else 0


def weights(result):
    return load_file(result.model_folder / "model.safetensors")


@pytest.mark.parametrize(
    "settings", [{"tune": "lora"}, {"tune": "head"}, {"tune": "full", "optimizer": "sgd", "momentum": 0.9}]
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_loses_nothing(trainer, stop, number, settings):
    """With every unit in one group and no noise, nothing is random, so the weights must match."""
    settings = settings | {"method": "batch", "batch_size": 32, "noise_multiplier": 0, "steps": 5, "insecure_seed": 0}
    settings |= {"learning_rate": 0.01, "checkpoint_every": 100}
    handler = signal.getsignal(number)
    run = stop(2, number, **settings)
    assert charged(run) == 2 and signal.getsignal(number) == handler
    resumed = trainer(output=run, resume=True, **settings).train()
    torch.testing.assert_close(weights(resumed), weights(trainer(**settings).train()))
    assert (resumed.steps_lost, charged(run)) == (0, 5)


def test_lost_steps_are_paid_for_and_not_repeated(trainer, stop, caplog):
    settings = {"noise_multiplier": None, "epsilon": 4, "steps": 8, "checkpoint_every": 3}
    run = stop(5, **settings)
    result = trainer(output=run, resume=True, micro_batch_size=3, **settings).train()
    logged = [json.loads(line)["step"] for line in (run / "private/steps.jsonl").read_text().splitlines()]
    assert logged == [1, 2, 3, 4, 6, 7, 8]
    assert (result.steps_lost, result.privacy["events"][0]["steps"]) == (2, 8) and 3.95 < result.epsilon <= 4
    assert "not repeated: 2" in caplog.text and "which ε includes: 2" in str(result)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_resumed_run_draws_fresh_samples_and_noise(tmp_path, seed):
    plan, seen = GroupPlan(200, 50, 3, 1.0, 1.0, 1e-5, group_size=50), []
    for resume in (False, True, True):
        sitting, noise = (
            mechanism.ClippingMechanism(plan, tmp_path / "ledger.json", seed, resume=resume),
            torch.zeros(9),
        )
        seen.append(tuple(sitting.draw()[0]))
        sitting.release_([noise])
        seen.append(tuple(noise.tolist()))
    assert len(set(seen)) == 6
    with pytest.raises(RuntimeError, match="spent"):
        mechanism.ClippingMechanism(plan, tmp_path / "ledger.json", seed, resume=True).draw()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"noise_multiplier": 0.5}, r"--noise-multiplier \(1.0, not 0.5\)"),
        ({"steps": 9}, "--steps"),
        ({"clip_norm": 2.0, "delta": 1e-6}, "--delta .*--clip-norm"),
        ({"batch_size": 8}, "--batch-size"),
        ({"insecure_seed": 1}, "--insecure-seed"),
        ({"method": "nonprivate"}, "--method"),
        ({"family": "clip"}, "base model's weights"),
        ({"train": tiny.dataset(31), "declared_units": 32}, "units of --data"),
        ({"label_column": "colour"}, "captions or labels"),
    ],
)
def test_changed_data_or_settings_are_refused_by_name(trainer, stop, change, named):
    run = stop(2, steps=4)
    with pytest.raises(UserError, match=named):
        trainer(output=run, resume=True, **{"steps": 4} | change)
    assert charged(run) == 2


def test_data_may_move_but_an_image_file_may_not_change(trainer, stop, tmp_path):
    (tmp_path / "a").mkdir()
    for seed in range(12):
        tiny.picture(seed).save(tmp_path / f"a/{seed}.png")
    rows = tiny.Dataset.from_list([{"image": f"{seed}.png", "caption": f"thing {seed}"} for seed in range(12)])
    run = stop(1, train=rows, image_root=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    tiny.picture(99).save(tmp_path / "a/5.png")
    with pytest.raises(UserError, match="differ: the images of --data"):
        trainer(output=run, resume=True, train=rows, image_root=tmp_path / "a")
    assert trainer(output=run, resume=True, train=rows, image_root=tmp_path / "b").train().steps_lost == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("ledger.json", b'"units": 32', b'"units": 33', "another count"),
        ("ledger.json", b'"declared"', b'"exact"', "another count"),
        ("ledger.json", b'"steps": 3', b'"steps": -3', "damaged"),
        ("ledger.json", b"}]}", b"", "damaged"),
        ("ledger.json", b'"format_version": 2', b'"format_version": 3', "later dpclip"),
        ("ledger.json", b'"noise_multiplier": 1.0', b'"noise_multiplier": 2.0', "another sampling rate or noise"),
        ("ledger.json", None, None, "is missing"),
        ("fingerprints.json", None, None, "Cannot read"),
    ],
)
def test_a_damaged_folder_is_refused(trainer, stop, name, old, new, message):
    file = stop(3, steps=4) / "private" / name
    file.write_bytes(file.read_bytes().replace(old, new)) if old else file.unlink()
    with pytest.raises(UserError, match=message):
        trainer(output=file.parent.parent, resume=True, steps=4).train()


def test_of_two_holders_of_one_ledger_only_one_goes_on(tmp_path):
    plan = GroupPlan(200, 50, 3, 1.0, 1.0, 1e-5, group_size=50)
    first, second = (mechanism.ClippingMechanism(plan, tmp_path / "ledger.json", resume=r) for r in (False, True))
    first.draw()
    with pytest.raises(ValueError, match="Another run has charged"):
        second.draw()


def test_resuming_clears_what_killed_processes_left(trainer, stop):
    private = stop(1) / "private"
    (private / "cache-0123").mkdir()
    (private / ".tmpAbC").touch()
    stop(2, resume=True)
    assert not (private / "cache-0123").exists() and not (private / ".tmpAbC").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(trainer, tmp_path, monkeypatch):
    save, run = tensor_files.save_file, tmp_path / "run"

    def fill_the_disk_on_the_third(tensors, path, metadata):
        if charged(run) < 3:
            return save(tensors, path, metadata)
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*--resume"):
        patch.setattr(tensor_files, "save_file", fill_the_disk_on_the_third)
        trainer(output=run, steps=5).train()
    assert not list(run.rglob("*.draft"))
    assert trainer(output=run, steps=5, resume=True).train().steps_lost == 1


@pytest.mark.parametrize("method", ["gcl", "nonprivate"])
def test_resume_starts_a_new_run_and_leaves_a_finished_one_alone(trainer, tmp_path, method):
    first, again = (
        trainer(output=tmp_path / "run", resume=True, held_out=tiny.dataset(6, 50), method=method) for _ in range(2)
    )
    result = first.train()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert again.train() == result
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict())


@pytest.fixture
def command(models, parquet, tmp_path):
    common = ["train", "--method", "gcl", "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run"]
    return [*common, "--noise-multiplier", 2, "--batch-size", 8, "--group-size", 4, "--resume"]


def test_a_second_run_on_a_folder_is_refused_and_a_second_signal_ends_at_once(command, cli, tmp_path):
    log = tmp_path / "log"
    [process] = launching.start(command, log, step_seconds=600)
    launching.wait_until(lambda: launching.drawn(log))
    status, _, errors = cli(*command)
    process.terminate()
    launching.wait_until(lambda: "Signal again" in log.with_suffix(".0").read_text())
    process.terminate()
    assert launching.finish([process]) == [-signal.SIGTERM]
    assert status == 2 and "Another run is using" in errors
    assert charged(tmp_path / "run") == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_outlast_a_signal_but_not_the_trainer(command, tmp_path, number):
    log = tmp_path / "log"
    [process] = launching.start([*command, "--steps", 100, "--workers", 2], log, step_seconds=0.2)
    launching.wait_until(lambda: launching.drawn(log) >= 2)
    workers = psutil.Process(process.pid).children()
    for each in [process, *workers] if number == signal.SIGTERM else [process]:
        os.kill(each.pid, number)
    assert launching.finish([process]) == [143 if number == signal.SIGTERM else -number]

    def has_ended(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(workers) == 2
    launching.wait_until(lambda: all(map(has_ended, workers)))


def test_twenty_kills_at_random_moments(command, tmp_path):
    """A kill comes some time after the folder is taken: in set-up, a step, a checkpoint or the export."""
    random, log, run = np.random.default_rng(0), tmp_path / "log", tmp_path / "run"
    command += ["--steps", 200, "--last-layers", 1]
    for cue in ["Privacy: ε", " done, "] * 10:  # the plan comes before the first step, and progress with the steps
        log.with_suffix(".0").write_text("")
        [process] = launching.start(command, log)
        launching.wait_until(lambda p=process, cue=cue: cue in log.with_suffix(".0").read_text() or not p.is_alive())
        time.sleep(random.uniform(0, 0.3) * random.random())
        process.kill()
        assert launching.finish([process]) == [-signal.SIGKILL], log.with_suffix(".0").read_text()
        assert charged(run) >= launching.drawn(log)
    assert launching.drawn(log) > 0
    assert launching.finish(launching.start(command, log)) == [0], log.with_suffix(".0").read_text()
    result = json.loads((run / "private/result.json").read_text())
    assert result["events"][0]["steps"] == charged(run) == 200 >= launching.drawn(log)
    assert result["steps_lost"] <= 20
    assert tiny.flat(load_file(run / "model/model.safetensors").values()).isfinite().all()


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "sketch.safetensors"])
def test_another_runs_file_is_refused(trainer, stop, cli, models, tmp_path, name):
    sibling, folder = trainer(method="anchored", steps=3), stop(2, method="anchored", steps=3)
    sibling.train()
    shutil.copy(sibling._folder.private / name, folder / "private")
    with pytest.raises(UserError, match="another run's"):
        trainer(output=folder, method="anchored", steps=3, resume=True).train()
    status, _, errors = cli("export", folder, "--model", models["siglip"], "--output", tmp_path / "export")
    assert (status == 2 and "another run's" in errors) == name.startswith("checkpoint")
