"""Budget cannot be refunded. A fault ends in a clear message or a recovery, and costs only the unsaved steps."""

import json
import os
import random
import resource
import shutil
import signal
import threading
from contextlib import contextmanager

import launching
import pytest
import tiny
import torch
from datasets import Dataset
from releases import card_of, refusal
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpclip import PrototypeConfig, UserError, build_prototypes
from dpclip.release.verify import verify


def events(run):
    return json.loads((run / "private/ledger.json").read_text())["events"]


def charged(run):
    return sum(event.get("steps", 0) for event in events(run))


def saved_step(run):
    with safe_open(run / "private/checkpoint.safetensors", "pt") as file:
        return json.loads(file.metadata()["dpclip"])["steps_done"]


@contextmanager
def after_step(number, action):
    """Of this sitting. `action` gets the optimizer."""
    steps = iter(range(1, 1000))
    with register_optimizer_step_post_hook(lambda optimizer, *_: action(optimizer) if next(steps) == number else None):
        yield


@contextmanager
def files_up_to(size):
    """The system then refuses longer ones, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def on_a_drive(tmp_path):
    (drive := tmp_path / "drive").mkdir()
    for seed in range(16):
        tiny.picture(seed).save(drive / f"{seed}.png")
    rows = [{"image": f"{seed}.png", "caption": f"thing {seed}", "label": "ab"[seed % 2]} for seed in range(16)]
    return drive, Dataset.from_list(rows)


@pytest.fixture
def export(cli, models, tmp_path):
    targets = (tmp_path / f"export{number}" for number in range(100))
    return lambda run: (cli("export", run, "--model", models["siglip"], "--output", folder := next(targets)), folder)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_drive_that_goes_away_stops_the_run_before_the_next_charge(trainer, on_a_drive, tmp_path, tune):
    (drive, rows), run = on_a_drive, tmp_path / "run"
    settings = {"train": rows, "image_root": drive, "output": run, "steps": 6, "checkpoint_every": 100, "tune": tune}
    with after_step(2, lambda _: drive.rename(tmp_path / "away")), pytest.raises(UserError, match=r"drive.*--resume"):
        trainer(**settings).train()
    assert charged(run) == 2
    (tmp_path / "away").rename(drive)
    assert trainer(resume=True, **settings).train().steps_lost == 0


@pytest.mark.parametrize("job", ["sketch", "prototypes"])
def test_a_drive_that_goes_away_during_the_encoding_costs_no_release(
    trainer, models, on_a_drive, tmp_path, monkeypatch, job
):
    (drive, rows), run, cat = on_a_drive, tmp_path / "run", torch.cat

    def unplug_once_encoding(*arguments, **options):
        if any((tmp_path / "cache").rglob("*.sqlite")) and drive.exists():
            drive.rename(tmp_path / "away")
        return cat(*arguments, **options)

    monkeypatch.setattr(torch, "cat", unplug_once_encoding)
    settings = {"image_root": drive, "output": run, "cache_dir": tmp_path / "cache", "micro_batch_size": 4}
    with pytest.raises(UserError, match="their drive is there"):
        if job == "sketch":
            trainer(train=rows, method="anchored", **settings).train()
        else:
            build_prototypes(models["clip"], PrototypeConfig(epsilon=1, labels=["a", "b"], **settings), rows)
    assert events(run) == [] if job == "sketch" else not run.exists()


def test_on_a_full_disk_nothing_is_charged_however_often_it_is_tried(trainer, stop, tmp_path):
    run, settings = tmp_path / "run", {"steps": 5, "declared_units": None}
    with files_up_to(20_000), pytest.raises(UserError, match=r"free some space"):
        trainer(output=run, **settings).train()
    assert not (run / "private/ledger.json").exists()
    stop(2, signal.SIGTERM, **settings)
    for _ in range(4):
        with files_up_to(20_000), pytest.raises(UserError, match=r"free some space.*--resume"):
            trainer(output=run, resume=True, **settings).train()
    assert charged(run) == 2 and trainer(output=run, resume=True, **settings).train().steps_lost == 0


def test_saving_takes_no_more_room_than_the_run_held_before_its_first_step(trainer, tmp_path, monkeypatch):
    sizes, fsync = [], os.fsync

    def measure(descriptor):
        files = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and path.suffix != ".jsonl"]
        if not any(path.name == "model.safetensors" for path in files):
            sizes.append(sum(path.stat().st_size for path in files))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", measure)
    trainer(output=tmp_path / "run", steps=4).train()
    assert len(sizes) > 12 and max(sizes) < sizes[0] + 5000


def test_prototypes_are_not_drawn_where_they_cannot_be_written(models, rows, tmp_path):
    config = PrototypeConfig(labels=list(tiny.COLOURS), epsilon=1, output=tmp_path / "run")
    with files_up_to(50_000), pytest.raises(UserError, match="nothing was spent"):
        build_prototypes(models["clip"], config, rows)
    assert build_prototypes(models["clip"], config, rows).epsilon <= 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA needs a vast address space")
def test_too_many_classes_for_the_memory_cost_nothing(trainer, tmp_path):
    names = [*tiny.COLOURS, *map(str, range(60_000))]  # their Gram matrix takes 29 GB
    classes = {"negatives": "classes", "label_column": "colour", "labels": names, "bank_size": len(names)}
    run = trainer(method="anchored", output=tmp_path / "run", **classes)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (24 << 30, limits[1]))
    try:
        with pytest.raises(UserError, match=r"out of memory.*nothing was spent.*fewer classes"):
            run.train()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert not (tmp_path / "run").exists()


def flip_a_bit(path, seed=0):
    data, chance = bytearray(path.read_bytes()), random.Random(seed)
    header = 8 + int.from_bytes(data[:8], "little")
    data[chance.randrange(header - 8) if seed % 2 else chance.randrange(header, len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


def put_in_a_nan(path, seed=0):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[max(tensors)].view(-1)[0] = torch.nan
    save_file(tensors, path, metadata)


def cut(path, seed=0):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(("damage", "seed"), [*((flip_a_bit, seed) for seed in range(4)), (put_in_a_nan, 0), (cut, 0)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(trainer, stop, export, damage, seed):
    run = stop(3, signal.SIGTERM, steps=5)
    damage(run / "private/checkpoint.safetensors", seed)
    (status, _, errors), folder = export(run)
    assert status == 0 and "checkpoint.previous.safetensors is used" in errors and "after step 2" in card_of(folder)
    assert verify(folder).record["events"][0]["steps"] == 3
    assert trainer(output=run, resume=True, steps=5).train().steps_lost == 1


@pytest.mark.parametrize("damage", [flip_a_bit, put_in_a_nan])
def test_with_no_good_checkpoint_nothing_is_exported_or_spent(trainer, stop, export, damage):
    run = stop(3, signal.SIGTERM, steps=5)
    for path in (run / "private").glob("checkpoint*"):
        damage(path)
    outcome, folder = export(run)
    assert "Cannot read the checkpoint" in refusal(outcome) and not folder.exists()
    with pytest.raises(UserError, match=r"Cannot read the checkpoint.*Restore it"):
        trainer(output=run, resume=True, steps=5).train()
    assert charged(run) == 3


@pytest.mark.parametrize("damage", [flip_a_bit, put_in_a_nan, cut])
def test_a_damaged_sketch_gives_way_to_its_spare(trainer, stop, tmp_path, damage):
    settings = {"method": "anchored", "steps": 4, "insecure_seed": 0, "resume": True}
    run = stop(2, signal.SIGTERM, **settings)
    whole, hopeless = (shutil.copytree(run, tmp_path / name) for name in ("whole", "hopeless"))
    for path in [run / "private/sketch.safetensors", *(hopeless / "private").glob("sketch*")]:
        damage(path)
    mended, expected = (trainer(output=folder, **settings).train().model_folder for folder in (run, whole))
    assert (mended / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="Cannot read the sketch"):
        trainer(output=hopeless, **settings).train()
    assert charged(hopeless) == 2


def test_weights_that_stop_being_finite_end_the_run_and_are_never_saved(trainer, export, tmp_path):
    run = tmp_path / "run"
    with (
        after_step(3, lambda optimizer: optimizer.param_groups[0]["params"][0].data.fill_(torch.inf)),
        pytest.raises(UserError, match="not finite after step 3"),
    ):
        trainer(output=run, steps=9).train()
    assert (charged(run), saved_step(run)) == (3, 2) and not (run / "model").exists()
    assert tiny.flat(load_file(export(run)[1] / "model.safetensors").values()).isfinite().all()


def test_finite_adapters_that_overflow_when_merged_are_not_exported(trainer, tmp_path):
    with pytest.raises(UserError, match=r"not finite.*Nothing was exported"):
        trainer(output=tmp_path / "run", steps=1, learning_rate=1e30).train()
    assert not (tmp_path / "run/model").exists()


def test_a_cache_that_is_cut_in_mid_run_changes_nothing(trainer, tmp_path):
    def cut_the_cache(_):
        files = list((tmp_path / "cache").rglob("*.sqlite"))
        assert files
        for path in files:
            os.truncate(path, 100)

    settings = {"last_layers": 1, "steps": 4, "batch_size": 32, "insecure_seed": 0}
    with after_step(2, cut_the_cache):
        disturbed = trainer(cache_dir=tmp_path / "cache", **settings).train().model_folder
    expected = trainer(**settings).train().model_folder
    assert (disturbed / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


@pytest.mark.parametrize("witness", ["checkpoint", "steps.jsonl"])
def test_an_older_ledger_is_brought_up_to_what_any_file_shows(trainer, stop, export, tmp_path, caplog, witness):
    older = shutil.copytree(stop(2, signal.SIGTERM, steps=8) / "private", tmp_path / "older")
    run = stop(5, signal.SIGTERM, steps=8, resume=True)
    for path in older.iterdir():
        if path.is_file() and not path.name.startswith(witness):
            shutil.copy(path, run / "private")
    assert charged(run) == 2 and verify(export(run)[1]).record["events"][0]["steps"] == 5
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        result = trainer(output=run, resume=True, steps=8).train()
    assert (len(steps), charged(run), result.steps_lost) == (3, 8, 0 if witness == "checkpoint" else 3)
    assert "was behind" in caplog.text


def test_an_older_ledger_cannot_hide_a_second_sketch(trainer, stop, tmp_path):
    settings = {"method": "anchored", "steps": 10, "noise_multiplier": 4.0}
    run = stop(2, signal.SIGTERM, **settings)
    older = (run / "private/ledger.json").read_bytes()
    for path in (run / "private").glob("sketch*"):
        path.unlink()
    with after_step(1, lambda _: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(KeyboardInterrupt):
        trainer(output=run, resume=True, **settings).train()
    untouched = shutil.copytree(run, tmp_path / "untouched")
    (run / "private/ledger.json").write_bytes(older)
    restored, expected = (trainer(output=folder, resume=True, **settings).train() for folder in (run, untouched))
    assert [event["kind"] for event in restored.privacy["events"]].count("gaussian") == 8
    assert restored.epsilon == pytest.approx(expected.epsilon, abs=0.002) and charged(run) == charged(untouched)


def test_a_damaged_or_foreign_log_charges_nothing(trainer, stop):
    other, run = trainer(steps=4).train().model_folder.parent, stop(2, signal.SIGTERM, steps=6)
    log = run / "private/steps.jsonl"
    assert '\\"steps\\": 2' in log.read_text()
    log.write_text(
        log.read_text().replace('\\"steps\\": 2', '\\"steps\\": 6') + (other / "private" / log.name).read_text()
    )
    assert trainer(output=run, resume=True, steps=6).train().steps_lost == 0


def test_a_signal_leaves_the_last_finished_step_on_disk_while_the_next_goes_on(models, parquet, tmp_path):
    """The launcher's SIGKILL comes before that step ends."""
    run, log = tmp_path / "run", tmp_path / "log"
    command = ["train", "--model", models["siglip"], "--data", parquet, "--output", run, "--tune", "full", "--resume"]
    command += ["--method", "gcl", "--noise-multiplier", 1, "--steps", 6, "--batch-size", 8]
    [process] = launching.start(command, log, step_seconds=[0, 0, 0, 600])
    launching.wait_until(lambda: launching.drawn(log) == 4)
    assert not (run / "private/checkpoint.safetensors").exists()
    process.terminate()
    launching.wait_until((run / "private/checkpoint.safetensors").exists)
    process.kill()
    assert launching.finish([process]) == [-signal.SIGKILL] and saved_step(run) == 3
    assert launching.finish(launching.start(command, log)) == [0]
    assert json.loads((run / "private/result.json").read_text())["steps_lost"] == 1


def test_that_save_does_not_wait_for_a_library_call(trainer, tmp_path, monkeypatch):
    """Python runs a handler in the main thread alone, and a signal to another thread does not wake that one."""
    run, saved, linear = tmp_path / "run", threading.Event(), torch.nn.functional.linear

    def signal_and_watch():
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        launching.wait_until((run / "private/checkpoint.safetensors").exists)
        saved.set()

    def stuck_in_step_three(*arguments):
        if (run / "private/ledger.json").exists() and charged(run) == 3 and not saved.is_set():
            threading.Timer(0.1, signal_and_watch).start()
            assert saved.wait(60) and saved_step(run) == 2
        return linear(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", stuck_in_step_three)
    with pytest.raises(KeyboardInterrupt, match="Saved after step 3"):
        trainer(output=run, steps=6, batch_size=32, checkpoint_every=100).train()


def test_a_signal_waits_until_a_charged_sketch_is_saved(trainer, tmp_path, monkeypatch, request):
    run, eigh = tmp_path / "run", torch.linalg.eigh
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signals = [signal.SIGINT]
        patch.setattr(torch.linalg, "eigh", lambda x: (signals and signal.raise_signal(signals.pop())) or eigh(x))
        trainer(output=run, method="anchored").train()
    assert len(events(run)) == 4
    assert len(trainer(output=run, method="anchored", resume=True).train().privacy["events"]) == 5
