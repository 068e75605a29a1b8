"""`dpclip plan`: its forecast, what it learns from a model and data, and extreme flags."""

import json
import math
import tempfile

import pytest
import tiny
from releases import refusal

from dpclip.training import forecast, planning

EMBEDDING, IMAGE_STATE = 4 * 768, 4 * 768 * 196


@pytest.mark.parametrize(
    ("limit", "cache", "skipped"),
    [
        (50, 3 * EMBEDDING + IMAGE_STATE, 0),
        (0.5, 3 * EMBEDDING, IMAGE_STATE),
        (0.004, EMBEDDING, 2 * EMBEDDING + IMAGE_STATE),
    ],
)
def test_the_forecast_keeps_every_store_within_the_caches_limit(cli, limit, cache, skipped):
    flags = ["--method", "anchored", "--tune", "lora+head", "--last-layers", 2, "--cache-limit", limit]
    status, out, err = cli("plan", "--units", 1000, "--noise-multiplier", 2, *flags, "--json")
    assert status == 0, err
    found = json.loads(out)["bytes"]
    assert (found["cache"], found["cache_skipped"]) == (1000 * cache, 1000 * skipped)


@pytest.mark.parametrize(
    "flags",
    [
        ("--epsilon", 1e308),
        ("--noise-multiplier", 1e-300),
        ("--noise-multiplier", 1e200),
        ("--noise-multiplier", 1, "--clip-norm", 1e308, "--json"),
        ("--epsilon", 3, "--steps", 10**400),
        ("--epsilon", 3, "--declared-units", 10**400),
        ("--noise-multiplier", 1, "--images", 10**400),
        ("--epsilon", 3, "--method", "auto", "--adapter-steps", 10**30),
    ],
)
def test_plan_explains_extreme_flags(cli, flags):
    assert "too large or too small" in refusal(cli("plan", "--units", 50_000, *flags))


@pytest.mark.parametrize(
    "flags",
    [
        "--noise-multiplier 1e-30",
        "--noise-multiplier 1e6",
        "--noise-multiplier 0",
        "--epsilon 1e12",
        "--epsilon 3 --method gcl --steps 2",
        "--epsilon 3 --units 1",
        "--epsilon 3 --units 1e12",
    ],
)
def test_any_private_plan_has_a_finite_forecast(done, flags):
    found = done("plan", "--units", 1000, *flags.split())["forecast"]
    assert -0.1 < found["gain_share"]["low"] < found["gain_share"]["high"] < 1
    assert 0 <= found["units_for_gain"] < math.inf and 0 < found["seconds"] < math.inf


def test_the_units_for_a_gain_are_where_auto_stops_refusing(refusing_small_data, done):
    needed = done("plan", "--units", 100, "--epsilon", 1)["forecast"]["units_for_gain"]
    assert [done("plan", "--units", n, "--epsilon", 1)["too_small"] for n in (needed - 1, needed)] == [True, False]


def test_a_paid_job_gains_by_its_share_and_not_by_the_cap(done, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    small = done("plan", "--units", 3000, "--account", tmp_path / "account", "--share", 0.02)
    alone = done("plan", "--units", 3000, "--epsilon", 1)
    assert small["epsilon"] == 8
    assert small["forecast"]["units_for_gain"] == pytest.approx(alone["forecast"]["units_for_gain"], rel=0.3)


def test_the_time_follows_the_tokens_that_are_encoded(done, monkeypatch):
    monkeypatch.setattr(planning, "seconds_a_token", lambda *_: 1.0)

    def seconds(*flags):
        return done("plan", "--units", 1000, "--noise-multiplier", 1, *flags)["forecast"]["seconds"]

    assert seconds() - seconds("--image-size", 112) == 1000 * (196 - 49)
    assert seconds("--captions", 3000) - seconds() == 2000 * 64
    assert seconds("--images", 5000) == seconds()  # a unit brings one image, with its one caption
    assert seconds("--images", 5000, "--pairs-per-unit", 3) - seconds() == 2000 * (196 + 64)


def test_with_a_model_the_time_and_the_disk_are_that_models(done, models, monkeypatch):
    plan = ["plan", "--units", 1000, "--noise-multiplier", 1, "--model", models["clip"]]
    found = []
    for each in (1.0, 3.0):
        monkeypatch.setattr(forecast, "_seconds_each", lambda *_, each=each, **__: each)
        found.append(done(*plan))
    assert found[1]["forecast"]["seconds"] - found[0]["forecast"]["seconds"] == 2 * 2000
    assert found[0]["bytes"]["cache"] == 2000 * 4 * forecast.load_encoder(models["clip"]).width
    assert "private" not in found[0]


def test_with_a_runs_own_settings_it_counts_and_scores_and_leaves_nothing(
    cli, done, models, parquet, tmp_path, monkeypatch
):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    settings = {"model": models["siglip"], "data": parquet, "account": "account", "share": 0.5, "output": "run"}
    (tmp_path / "run.yaml").write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def files():
        return {path: path.is_file() and path.read_bytes() for path in [*tmp_path.rglob("*"), *parquet.rglob("*")]}

    before, planned = files(), done("plan", "--config", "run.yaml")
    assert "PRIVATE" in cli("plan", "--config", "run.yaml")[1] and files() == before
    assert (planned["units"], planned["private"], planned["base_scores"]["held_out"]) == (32, True, True)
    assert planned["base_scores"]["metrics"] == done("train", "--config", "run.yaml")["base"]


def test_data_is_counted_by_its_unit_and_scored_even_if_none_is_held_out(cli, done, models, tmp_path):
    tiny.dataset(12).add_column("patient", list("abc" * 4)).to_parquet(tmp_path / "rows.parquet")
    plan = ["plan", "--data", tmp_path / "rows.parquet", "--noise-multiplier", 1]
    assert "--unit-column" in refusal(cli(*plan))  # as train would
    plan += ["--unit-column", "patient"]
    counted, scores = done(*plan), done(*plan, "--model", models["clip"], "--eval-limit", 9)["base_scores"]
    assert (counted["units"], counted["private"], counted["base_scores"]) == (3, True, None)
    assert (scores["n"], scores["held_out"]) == (9, False)
    assert "Drop those, or --data" in refusal(cli(*plan, "--units", 5))


def test_data_must_have_the_unit_of_its_account(cli, done, parquet, tmp_path):
    done("account", "open", tmp_path / "people", "--epsilon", 8, "--unit-column", "patient")
    plan = ["plan", "--data", parquet, "--account", tmp_path / "people", "--share", 0.5]
    assert "another definition of a unit" in refusal(cli(*plan))


def test_under_a_cap_for_each_unit_it_counts_those_who_can_pay(done, models, tmp_path):
    people = {"old": "abcd", "new": "cdefg"}
    for name, keys in people.items():
        rows = tiny.dataset(len(keys), start=ord(keys[0])).add_column("patient", list(keys))
        rows.to_parquet(tmp_path / f"{name}.parquet")
    done("account", "open", tmp_path / "account", "--epsilon", 8, "--per-unit", "--unit-column", "patient")
    paid = ["--account", tmp_path / "account", "--unit-column", "patient", "--share"]
    done("train", "--model", models["clip"], "--data", tmp_path / "old.parquet", "--output", tmp_path / "1", *paid, 0.6)
    assert [done("plan", "--data", tmp_path / "new.parquet", *paid, share)["units"] for share in (0.3, 0.6)] == [5, 3]


def test_a_risk_is_planned_as_its_epsilon_is(done):
    by_risk = done("plan", "--units", 3000, "--max-advantage", 0.2)
    by_epsilon = done("plan", "--units", 3000, "--epsilon", by_risk["epsilon"])
    assert by_epsilon["advantage"] == pytest.approx(0.2, abs=0.002)
    for name in ("units_for_gain", "gain_share"):
        assert by_risk["forecast"][name] == pytest.approx(by_epsilon["forecast"][name], rel=0.01, abs=0.011)


def test_images_alone_are_planned_by_their_own_method(refusing_small_data, done, vision_models, parquet):
    found = done("plan", "--data", parquet, "--model", vision_models["vit"], "--noise-multiplier", 1, "--steps", 1)
    assert (found["method"], found["recommended"]["method"], found["too_small"]) == ("gcl", "gcl", False)
    assert "images alone" in found["forecast"]["caveats"][-1]


def test_ancestors_add_to_epsilon_as_in_training_and_not_to_the_gain(cli, done, trainer, parquet, tmp_path):
    base = trainer(method="moments").train().model_folder
    budget = ["--noise-multiplier", 2, "--declared-units", 32]
    planned, alone = done("plan", "--model", base, *budget), done("plan", *budget)
    trained = done("train", "--model", base, "--data", parquet, "--output", tmp_path / "next", *budget)
    assert planned["epsilon"] == trained["epsilon"] > alone["epsilon"]
    assert planned["forecast"]["units_for_gain"] == alone["forecast"]["units_for_gain"]
    assert "cannot be added up" in refusal(cli("plan", "--model", base, *budget, "--unit-column", "patient"))


def test_held_out_units_are_not_planned_with(done):
    assert done("plan", "--units", 900, "--eval-fraction", 0.3, "--epsilon", 8)["units"] == 630


def test_a_continued_model_is_planned_with_its_accounts_unit(trainer, done, tmp_path):
    done("account", "open", account := tmp_path / "shop", "--epsilon", 8, "--per-unit", "--unit-column", "caption")
    model = trainer(account=account, share=0.5, noise_multiplier=None, unit_column="caption").train().model_folder
    assert done("plan", "--model", model, "--units", 7000, "--account", account, "--share", 0.25)["epsilon"] == 8
