"""`dpclip train` and `dpclip demo`, and their bad input."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.data.sources import load_digits
from dpclip.methods import METHODS
from dpclip.training import forecast


@pytest.fixture
def train(cli, models, parquet, tmp_path):
    def run(*arguments):
        return cli("train", "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run", *arguments)

    return run


def assert_refused(outcome, *phrases):
    status, out, err = outcome
    assert (status, out) == (2, "")
    [message] = [line for line in err.splitlines() if line.startswith("error: ")]
    assert all(phrase in message for phrase in phrases), message


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("--epsilon 0", ["--epsilon must be above 0"]),
        ("--epsilon -1", ["--epsilon must be above 0"]),
        ("--epsilon nan", ["--epsilon must be a finite"]),
        ("--epsilon inf", ["--epsilon must be a finite"]),
        ("--epsilon eight", ["--epsilon", "'eight'"]),
        ("--epsilon 8 --clip-norm 1e-30", ["--clip-norm must be at least 1e-12"]),
        ("--steps 1", ["Set a privacy budget"]),
        ("--epsilon 8 --noise-multiplier 1", ["not both"]),
        ("--epsilon 8 --steps 1 --epochs 1", ["not both"]),
        ("--epsilon 8 --delta 0.03125", ["below 1/N = 0.0312"]),
        ("--epsilon 8 --batch-size 33", ["only 32 units"]),
        ("--epsilon 8 --caption-column title", ["no column 'title'", "'image', 'caption', 'colour'"]),
        ("--epsilon 8 --image-column colour", ["not images"]),
        ("--epsilon 8 --image-column caption", ["readable", "--image-root"]),
        ("--epsilon 8 --caption-column colour", ["not text"]),
        ("--epsilon 8 --split dev2", ["no split 'dev2'", "'train', 'validation'"]),
        ("--epsilon 8 --eval-split train", ["names the training split"]),
        ("--epsilon 8 --eval-data missing.parquet", ["no file or folder missing.parquet"]),
        ("--epsilon 8 --image-size 30", ["multiple", "24 or 32"]),
        ("--epsilon 8 --model /no/such/model", ["no model at"]),
        ("--epsilon 8 --templates /no/such/file", ["Cannot read --templates"]),
        ("--epsilon 8 --config /no/such/file", ["Cannot read --config"]),
        ("--epsilon 8 --tune head --last-layers 2", ["trains no layers"]),
        ("--noise-multiplier 1 --tune head --freeze text", ["nothing to train"]),
        ("--epsilon 8 --report-to somewhere", ["tensorboard, wandb, mlflow"]),
        ("--epsilon 8 --unit-col patient", ["unrecognized", "--unit-col"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(train, tmp_path, arguments, phrases):
    assert_refused(train("--json", *arguments.split()), *phrases)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("type", "not a supported model"),
        ("pickle", "never opened"),
        ("cut", "whole weights"),
        ("partial", "lacks weights"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(train, models, tmp_path, fault, phrase):
    folder = shutil.copytree(models["clip"], tmp_path / "model")
    weights = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    if fault == "type":
        (folder / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}')
    elif fault == "pickle":
        torch.save(tensors, folder / "pytorch_model.bin")
        weights.unlink()
    elif fault == "cut":
        weights.write_bytes(weights.read_bytes()[:5000])
    else:
        save_file({name: tensor for name, tensor in tensors.items() if "text_" not in name}, weights)
    assert_refused(train("--epsilon", 8, "--model", folder), phrase)


def test_files_that_are_not_data_are_refused(train, tmp_path):
    for name, phrase in (("a.parquet", "as Parquet"), ("a.docx", "not supported")):
        (tmp_path / name).write_text("hello")
        assert_refused(train("--epsilon", 8, "--data", tmp_path / name), phrase)
    assert_refused(train("--epsilon", 8, "--output", tmp_path / "a.docx/run"), "no writable folder")


def test_a_run_is_never_overwritten(train, tmp_path):
    status, out, _ = train("--noise-multiplier", 1, "--steps", 1)
    assert status == 0 and "| base | tuned |" in " ".join(out.split()) and "differentially private" in out
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert_refused(train("--noise-multiplier", 1), "already holds a run")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_of_two_trainers_on_one_folder_only_the_first_trains(trainer, tmp_path):
    first, second = (trainer(output=tmp_path / "run") for _ in range(2))
    first.train()
    with pytest.raises(UserError, match="already holds a run"):
        second.train()


@pytest.mark.parametrize(
    ("variable", "value", "phrase"),
    [("WORLD_SIZE", "2", "have not joined up"), ("ACCELERATE_MIXED_PRECISION", "fp16", "loss scaler")],
)
def test_launches_that_would_break_the_guarantee_are_refused(train, monkeypatch, variable, value, phrase):
    monkeypatch.setenv(variable, value)
    assert_refused(train("--epsilon", 8), phrase)


def test_flags_override_the_config_file(train, tmp_path):
    (tmp_path / "run.yaml").write_text("epsilon: 2\ndelta: 1e-6\nbatch-size: 16\nepochs: 9\nmethod: batch\n")
    status, out, _ = train(
        "--declared-units", 32, "--config", tmp_path / "run.yaml", "--noise-multiplier", 3, "--steps", 2, "--json"
    )
    result = json.loads(out)
    assert (status, result["delta"], result["method"], result["groups"]) == (0, 1e-6, "batch", 1)
    assert result["events"] == [{"kind": "poisson_gaussian", "sampling_rate": 0.5, "noise_multiplier": 3, "steps": 2}]


def test_python_settings_are_checked_like_flags(models, rows, tmp_path):
    for settings in ({"epsilon": True}, {"steps": 1.5}, {"tune": "all"}, {"clip_norm": None}, {"eval_public": "no"}):
        with pytest.raises(UserError, match=f"--{next(iter(settings)).replace('_', '-')} must be"):
            DPConfig(**settings)
    with pytest.raises(UserError, match="every row to be reachable"):
        DPTrainer(models["clip"], DPConfig(epsilon=1, output=tmp_path), rows.to_iterable_dataset())


def test_plan_gives_the_noise_that_train_uses(cli, train, tmp_path):
    settings = ["--epsilon", 3, "--batch-size", 8, "--epochs", 1, "--group-size", 2, "--json"]
    trained = json.loads(train(*settings, "--insecure-seed", 1)[1])
    planned = json.loads(cli("plan", "--units", trained["units"], *settings)[1])
    assert trained["units"] != 32 and planned["noise_multiplier"] == trained["events"][0]["noise_multiplier"]
    settings += ["--declared-units", 32]
    planned, trained = (
        json.loads(cli("plan", *settings)[1]),
        json.loads(train(*settings, "--output", tmp_path / "2")[1]),
    )
    assert (planned["steps"], planned["groups"], planned["sensitivity"]) == (4, 4, 0.2)
    assert planned["noise_multiplier"] == trained["events"][0]["noise_multiplier"]
    assert planned["epsilon"] == trained["epsilon"]
    assert "no guarantee" in cli("plan", "--units", 32, "--method", "nonprivate")[1]
    assert_refused(cli("plan", "--epsilon", 3), "--units")


def test_the_demo_runs_on_held_out_digits_and_never_reuses_a_folder(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo-1").mkdir(parents=True)
    status, out, err = cli("demo", "--model", models["siglip"], "--steps", 2, "--json")
    assert "image_size" not in (tmp_path / "runs/demo-2/private/config.yaml").read_text()  # 112 may not fit a model
    result, digits = json.loads(out), load_digits()
    assert (status, result["model"]) == (0, "runs/demo-2/model") and f"Data: {len(digits['train'])} images" in err
    assert 7.9 < result["epsilon"] <= 8 and "acc1" in result["tuned"]
    keys = [set(tiny.records(digits[split]).unit_keys) for split in ("train", "test")]
    assert keys[0].isdisjoint(keys[1]) and 350 < len(keys[1]) < 450


def test_the_cpu_forecast_follows_the_work_and_says_how_to_try_less(models, monkeypatch, caplog):
    monkeypatch.setattr(forecast, "_seconds_each", lambda encoder, side, roughly: 1.0)
    encoder = forecast.load_encoder(models["clip"])

    def announced(scored=(0, 0), texts=None, **settings):
        caplog.clear()
        config = DPConfig(method="gcl", noise_multiplier=1, epochs=4, **settings)
        with caplog.at_level("INFO", "dpclip"):
            forecast.announce_cpu_time(encoder, config, METHODS["gcl"](config, 900), scored, texts=texts)
        return caplog.text

    assert "roughly 4 hours" in announced() and "To try less" in announced()
    assert "roughly 6 hours" in announced(tune="full")
    assert "roughly 30 minutes" in announced(tune="head")
    assert "roughly 2 hours" in announced(last_layers=1) and "roughly 3 hours" in announced(last_layers=1, cache=False)
    assert "roughly 15 minutes" in announced(tune="head", texts=10)
    assert "less: --tune head --image-size 112 --batch-size 256, or a" in announced()
    assert "less: --steps 4 --eval-limit 200, or a" in announced((201, 0), tune="head", image_size=112, batch_size=256)
    encoder.at_own_size = encoder
    assert "roughly 50 minutes" in announced((600, 0), tune="head")
    assert "roughly 40 minutes" in announced((600, 0), tune="head", own_size=False)
