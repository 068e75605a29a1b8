"""`--method auto` chooses from the settings and the model, says why, and refuses a run that cannot gain."""

import json
import re
import signal

import pytest
import tiny

from dpclip import DPConfig, UserError
from dpclip.audit import AuditConfig
from dpclip.config import BudgetConfig
from dpclip.training import auto

MOMENTS, GCL = {"method": "moments", "tune": "head"}, {"method": "gcl", "tune": "lora"}


@pytest.mark.parametrize(
    ("family", "settings", "chosen"),
    [
        ("siglip", {}, MOMENTS),
        ("siglip", {"tune": "head"}, {"method": "moments"}),
        ("siglip", {"label_column": "colour"}, MOMENTS),
        ("clip", {"freeze": "text"}, MOMENTS),
        ("siglip", {"freeze": "text"}, GCL),
        ("siglip", {"tune": "full"}, {"method": "gcl"}),
        *(("siglip", {name: 2}, GCL) for name in ("views", "steps", "epochs", "last_layers", "group_size")),
        ("siglip", {"negatives": "public.csv", "steps": 2}, {"method": "anchored", "tune": "head"}),
        ("siglip", {"adapter_steps": 2}, {"method": "anchored", "tune": "lora+head"}),
        ("siglip", {"tune": "lora+head"}, {"method": "anchored"}),
        ("small-resnet", {}, {"method": "gcl", "tune": "full"}),
    ],
)
def test_what_it_chooses(models, family, settings, chosen):
    found = auto.choices(DPConfig(**settings), tiny.load(models.get(family, family)))
    assert {choice.name: choice.value for choice in found} == chosen


@pytest.mark.parametrize(("canary", "method"), [("gradient", "gcl"), ("pair", "moments")])
def test_an_audit_gets_a_method_that_its_canaries_can_attack(canary, method):
    assert auto.choices(AuditConfig(canary=canary))[0].value == method


@pytest.mark.parametrize("more", [[], ["--epochs", 2]])
def test_too_few_units_are_refused_before_the_count(refusing_small_data, cli, done, models, parquet, tmp_path, more):
    flags = ["--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run", "--epsilon", 8, *more]
    status, _, errors = cli("train", *flags)
    assert status == 2 and re.search(r"32 units are too few .* about 7\d0 units.*--accept no-gain", errors)
    assert not (tmp_path / "run/private/ledger.json").exists()
    assert done("inspect", *flags)["refusals"] == ["no-gain"]
    assert done("inspect", *flags, "--accept", "no-gain")["refusals"] == []
    status, _, errors = cli("train", *flags, "--accept", "no-gain")
    method = json.loads((tmp_path / "run/model/privacy.json").read_text())["method"]
    assert status == 0 and method == ("gcl" if more else "moments") and f"--method {method}: " in errors
    assert not [path for path in (tmp_path / "run/model").glob("*.*") if b"no-gain" in path.read_bytes()]


@pytest.mark.parametrize(
    ("units", "settings", "is_refused"),
    [
        (300, {"epsilon": 8}, True),
        (1000, {"epsilon": 8}, False),
        (1000, {"epsilon": 1}, True),
        (5000, {"epsilon": 1}, False),
        (300, {"epsilon": 8, "declared_units": 5000}, True),
        (5000, {"epsilon": 8, "steps": 2, "batch_size": 16}, False),
        (30, {"noise_multiplier": 0}, False),
    ],
)
def test_the_refusal_goes_by_the_units_and_the_budget(refusing_small_data, units, settings, is_refused):
    assert any(auto.no_gain(auto.planned(BudgetConfig(**settings), units))) == is_refused


@pytest.mark.parametrize("epsilon", [0.5, 3])
def test_the_units_that_a_refusal_names_would_do(refusing_small_data, epsilon):
    [refusal] = auto.no_gain(auto.planned(BudgetConfig(epsilon=epsilon), 100))
    named = int(re.search(r"about ([\d,]+)", refusal.reason)[1].replace(",", ""))
    is_refused = [any(auto.no_gain(auto.planned(BudgetConfig(epsilon=epsilon), n))) for n in (named, named * 4 // 5)]
    assert is_refused == [False, True]


@pytest.mark.parametrize(
    "settings",
    [{"method": "gcl"}, {"method": "anchored", "tune": "lora+head", "last_layers": 1, "negatives": "sketch"}],
)
def test_a_resumed_run_keeps_its_method_and_is_not_refused(refusing_small_data, trainer, stop, settings):
    run = trainer(output=stop(1, signal.SIGTERM, **settings), method="auto", resume=True)
    assert {name: getattr(run.args, name) for name in settings} == settings and run.train().steps_lost == 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"noise_multiplier": None}, "privacy budget"), ({"spread_out": 1}, "--method logit")]
)
def test_its_settings_are_still_checked(trainer, settings, message):
    with pytest.raises(UserError, match=message):
        trainer(method="auto", **settings)


@pytest.mark.parametrize(("units", "too_small"), [(100, True), (7000, False)])
def test_plan_recommends_what_auto_does(refusing_small_data, cli, done, units, too_small):
    flags = ("plan", "--units", units, "--epsilon", 3)
    values = done(*flags)
    assert values["recommended"] == MOMENTS == {name: values[name] for name in MOMENTS}
    assert values["too_small"] == too_small == ("too few" in cli(*flags)[1])


@pytest.mark.parametrize(
    ("family", "settings", "is_offered"),
    [
        ("clip", {}, True),
        ("clip", {"freeze": "image"}, False),
        ("clip", {"image_size": 16}, False),
        ("siglip", {}, False),  # its head is on the text tower anyway
        ("siglip", {"steps": 2}, True),
        ("small-resnet", {}, False),
    ],
)
def test_it_offers_to_keep_an_image_index_where_that_takes_the_flag(models, family, settings, is_offered):
    encoder = tiny.load(models.get(family, family), image_size=settings.get("image_size"))
    assert ("--freeze image" in str(auto.choices(DPConfig(**settings), encoder)[-1])) == is_offered
