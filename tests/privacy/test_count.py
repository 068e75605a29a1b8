"""N is noisy or declared, is paid for, and is all that a release says of the number of units."""

import json
import math

import numpy as np
import pytest
import releases
import tiny
from google_accountant import google_epsilon
from releases import card_of, files_in, forge, record_of, refusal, train_on
from scipy import stats

from dpclip import PrototypeConfig, UserError, build_prototypes
from dpclip.models import calibration
from dpclip.privacy.composition import Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Exponential, Gaussian, PoissonGaussian, event_from_json
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release.verify import verify

release = releases.release  # a fixture
NOISY = {"declared_units": None}
BY_EPSILON = {"noise_multiplier": None, "epsilon": 4, **NOISY}


@pytest.fixture
def comes_out(monkeypatch):
    """Fixes the noisy count."""
    return lambda units: monkeypatch.setattr(Count, "drawn", lambda count, _: Count(units, count.kind, count.epsilon))


@pytest.fixture
def build(models, parquet, tmp_path):
    outputs = (tmp_path / f"built{number}" for number in range(100))

    def run(rows, **settings):
        candidates = parquet / "validation.parquet" if settings.get("variant") == "public" else None
        settings = {"epsilon": 4, "variant": "mean", "labels": list(tiny.COLOURS)} | settings
        config = PrototypeConfig(output=next(outputs), candidates=candidates, **settings)
        return build_prototypes(models["clip"], config, rows)

    return run


def test_the_noise_is_discrete_laplace_and_n_is_at_least_one():
    noise = np.array([Count(1000, "laplace", 0.5).drawn(seed).units - 1000 for seed in range(8000)])
    edges = np.arange(-8, 8)
    expected = np.diff(stats.dlaplace.cdf(edges, 0.5), prepend=0, append=1)
    assert stats.chisquare(np.bincount(np.searchsorted(edges, noise)), 8000 * expected).pvalue > 0.01
    assert min(Count(2, "laplace", 0.1).drawn(seed).units for seed in range(50)) == 1
    assert len({Count(1000, "laplace", 0.01).drawn(None).units for _ in range(10)}) > 5


def published(folder):
    """All but the trained weights, of which it keeps the size."""
    files = files_in(folder)
    stated = json.loads(files.pop("privacy.json"))
    stated["files"] = {name: digest for name, digest in stated["files"].items() if not name.endswith(".safetensors")}
    return stated, {name: len(data) if name.endswith(".safetensors") else data for name, data in files.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "gcl"},
        {"method": "batch", "tune": "head", "batch_size": 8, "selective_release": True, "epsilon": 8},
        {"method": "anchored"},
        {"method": "logit", "tune": "head", "delta": 0.01},
    ],
)
def test_n_and_one_more_give_one_release_when_their_noisy_counts_agree(trainer, comes_out, monkeypatch, settings):
    comes_out(37)
    settings = BY_EPSILON | {"steps": None, "epochs": 1, "batch_size": None} | settings
    trainers = [trainer(train=tiny.dataset(units), **settings) for units in (32, 33)]
    # The refit's cosines are of the released weights on made-up inputs, and so vary with the noise.
    monkeypatch.setattr(calibration.Start, "synthetic_cosines", lambda *_: ([0.0, 0.1], [0.3, 0.2]))
    first, second = (own.train().model_folder for own in trainers)
    assert published(first) == published(second)
    assert trainers[0]._engine.peak_rate == trainers[1]._engine.peak_rate
    stated, target = verify(first).record, settings["epsilon"]
    assert (stated["units"], stated["count"]) == (37, {"kind": "laplace", "epsilon": 0.02 * target})
    assert 0.99 * target < stated["epsilon"] <= target and "roughly 37 images" in card_of(first)
    if "selective_release" not in settings:
        events = google_epsilon(list(map(event_from_json, stated["events"])), stated["delta"])
        assert 0 <= stated["epsilon"] - 0.02 * target - events < 0.03


@pytest.mark.parametrize("settings", [{"centre": True}, {"variant": "public"}, {"variant": "probe"}])
def test_so_do_prototypes(build, comes_out, settings):
    comes_out(37)
    first, second = (build(tiny.dataset(units), **settings).model_folder for units in (32, 33))
    assert published(first) == published(second)
    stated = verify(first).record
    assert (stated["units"], stated["count"]["epsilon"]) == (37, 0.08) and 3.97 < stated["epsilon"] <= 4
    assert stated["events"] == [{"kind": "exponential", "epsilon": 3.92}] or settings.get("variant") != "public"


def test_real_runs_publish_a_noisy_count(trainer, build, rows):
    """The seed voids the guarantee, and still draws and charges the count."""
    for seed in (1, 2):
        noise = Count(100, "laplace", 0.1).drawn(seed).units - 100
        trained = trainer(tune="head", insecure_seed=seed, **NOISY).train().privacy
        built = build(rows, epsilon=None, noise_multiplier=2, insecure_seed=seed).privacy
        for stated in (trained, built):
            assert noise and (stated["units"], stated["count"]) == (32 + noise, {"kind": "laplace", "epsilon": 0.1})


@pytest.mark.parametrize("settings", [{"noise_multiplier": 0}, {"method": "nonprivate"}])
def test_a_run_with_no_noise_has_the_exact_count(trainer, settings):
    stated = trainer(**NOISY, **settings).train().privacy
    assert (stated["private"], stated["units"], stated["count"]) == (False, 32, {"kind": "exact"})


@pytest.mark.parametrize("method", ["gcl", "anchored"])
@pytest.mark.parametrize("declared", [False, True])
def test_n_never_bounds_the_data(trainer, comes_out, monkeypatch, caplog, method, declared):
    comes_out(5)
    sizes, uniform = [], RandomStream.uniform
    monkeypatch.setattr(RandomStream, "uniform", lambda stream, count: sizes.append(count) or uniform(stream, count))
    settings = {"declared_units": 5, "batch_size": 5} if declared else NOISY
    folder = trainer(method=method, tune="head", steps=1, **settings).train().model_folder
    assert json.loads((folder.parent / "private/steps.jsonl").read_text())["pairs"] == 32
    assert set(sizes) == {32}  # the sketch's coins too
    assert verify(folder).record["events"][-1]["sampling_rate"] == 1
    assert ("far from the 32 units" if declared else "N came out below --batch-size") in caplog.text


def test_a_declared_count_is_free_and_the_card_says_whose_it_is(cli, models, parquet, build, rows, tmp_path, caplog):
    common = ["--model", models["clip"], "--data", parquet, "--tune", "head", "--steps", 1, "--epsilon", 2]
    status, out, err = cli("train", *common, "--declared-units", 30, "--output", tmp_path / "run", "--json")
    assert status == 0 and "far from" not in err
    for folder in (json.loads(out)["model"], build(rows, epsilon=2, declared_units=30).model_folder):
        stated = verify(folder).record
        assert (stated["units"], stated["count"]) == (30, {"kind": "declared"})
        assert 1.98 < google_epsilon(list(map(event_from_json, stated["events"])), stated["delta"]) <= 2
    assert "The owner declared N" in card_of(tmp_path / "run/model")
    declared = [*common, "--declared-units", 8, "--batch-size", 9, "--output", tmp_path / "other"]
    assert "--declared-units is 8" in refusal(cli("train", *declared))


def test_plan_sets_the_counts_share_aside(cli):
    noisy, declared = (
        json.loads(cli("plan", flag, 7000, "--epsilon", 8, "--json")[1]) for flag in ("--units", "--declared-units")
    )
    assert (noisy["count"], declared["count"]) == ({"kind": "laplace", "epsilon": 0.16}, {"kind": "declared"})
    assert noisy["noise_multiplier"] > 1.005 * declared["noise_multiplier"] and 7.95 < noisy["epsilon"] <= 8


@pytest.mark.parametrize(
    ("units", "settings", "said"),
    [
        (1, {"selective_release": True, "batch_size": 2, "steps": 8, "epsilon": 1}, "every batch is accepted"),
        (200, {"delta": 0.01}, "--delta is not below 1/N"),
    ],
)
def test_a_run_is_never_refused_once_its_count_is_paid(trainer, build, rows, comes_out, caplog, units, settings, said):
    comes_out(units)
    settings = BY_EPSILON | settings
    assert verify(trainer(tune="head", **settings).train().model_folder).record["epsilon"] <= settings["epsilon"]
    assert said in caplog.text
    assert verify(build(rows, delta=0.01).model_folder).record["delta"] < 1 / units


def test_the_count_is_stored_before_its_first_use_and_resuming_reuses_it(trainer, stop, comes_out):
    comes_out(41)
    run = stop(1, **NOISY)
    ledger = json.loads((run / "private/ledger.json").read_text())
    assert (ledger["format_version"], ledger["units"], ledger["count"]["epsilon"]) == (2, 41, 0.1)
    comes_out(20)
    stated = trainer(output=run, resume=True, **NOISY).train().privacy
    assert (stated["units"], stated["events"][0]["sampling_rate"]) == (41, 12 / 41)


def test_every_ancestors_count_is_added(models, rows, comes_out, tmp_path):
    comes_out(32)
    first = train_on(models["clip"], rows, tmp_path / "first", **NOISY).train().model_folder
    second = verify(train_on(first, rows, tmp_path / "second", **NOISY).train().model_folder).record
    events = google_epsilon([PoissonGaussian(0.375, 1.0, 4)], 1e-5)
    assert 0 <= second["epsilon"] - 0.2 - events < 0.03 and "planned beforehand" in card_of(tmp_path / "second/model")


def test_a_release_that_hides_its_count_fails(trainer):
    folder = trainer(tune="head", **NOISY).train().model_folder
    forge(folder, "once: epsilon 0.1", "once", ["README.md"])
    with pytest.raises(UserError, match="does not list the count"):
        verify(folder)
    forge(folder, '"epsilon": 0.1', '"epsilon": 0.01', ["config.json", "privacy.json"])
    with pytest.raises(UserError, match=f"it states ε = {record_of(folder)['epsilon']}, but"):
        verify(folder)


@pytest.mark.parametrize("counted", [False, True])
def test_a_pure_release_beside_a_gaussian_one_is_bounded_by_what_the_best_attack_gets(counted):
    """Randomised response is the worst ε-DP release. With it, the likelihood ratio test is known exactly."""
    pure, noise, truthful = 1.5, 2.0, 1 / (1 + math.exp(-1.5))
    events, count = ((), Count(9, "laplace", pure)) if counted else ((Exponential(pure),), None)
    guarantee = total([Run(True, None, False, 1e-5, (Gaussian(noise), *events), count)])
    thresholds, shift = np.linspace(-2, 5, 400), 1 / noise

    def flagged(sign, chance):
        tails = [stats.norm.sf((thresholds - loss - sign * shift**2 / 2) / shift) for loss in (pure, -pure)]
        return chance * tails[0] + (1 - chance) * tails[1]

    absent, present = flagged(-1, 1 - truthful), flagged(1, truthful)
    bounds = np.array(best_true_positive_rates(guarantee, absent))
    assert (present <= bounds).all() and (bounds[absent > 1e-4] <= 1.5 * present[absent > 1e-4]).all()
    assert (present - math.exp(guarantee.epsilon) * absent).max() <= 1e-5
    assert (present - math.exp(guarantee.epsilon - 0.1) * absent).max() > 1e-5
    assert guarantee.worst.spent.accountant == ("prv" if counted else "prv+pure")


@pytest.mark.parametrize("labels", [None, list(tiny.COLOURS)])
def test_the_card_says_where_the_label_set_came_from(trainer, build, rows, labels):
    named = {"labels": labels} if labels else {"labels": None, "accept": ["class-names"]}
    for result in (trainer(tune="head", label_column="colour", **named).train(), build(rows, **named)):
        card = card_of(result.model_folder)
        assert result.privacy["class_names_from"] == ("--labels" if labels else "ClassLabel")
        assert "published unprotected" in card and ("private folder names" in card) == (labels is None)
    assert ("assumed public" in card) == (labels is None)  # where the prototypes' card lists them


@pytest.mark.parametrize("label_column", [None, "colour"])
def test_the_card_has_no_label_set_where_each_row_brings_its_own_text(trainer, label_column):
    assert "label set" not in card_of(trainer(tune="head", label_column=label_column).train().model_folder)


def test_one_long_caption_leaves_no_trace_in_the_exported_tokenizer(trainer):
    """With all captions cached, the tokenizer's last call is the one that measures the long text."""
    captions = ["No acute disease.", "Heart is normal."] * 20
    exports = []
    for own, seed in [(captions, 0), *(([*captions, " ".join(captions[:2])], seed) for seed in range(4))]:
        rows = tiny.dataset(len(own)).select_columns(["image"]).add_column("caption", own)
        settings = {"tune": "head", "declared_units": 40, "batch_size": 8, "steps": 8, "insecure_seed": seed}
        exports.append(published(trainer("clip", rows, **settings).train().model_folder))
    assert all(export == exports[0] for export in exports)
