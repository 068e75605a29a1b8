"""Training on from a dpclip model, and releasing a checkpoint."""

import json
import random
from itertools import product

import dp_accounting as dp
import pytest
import releases
import tiny
import torch
import transformers
from releases import card_of, files_in, forge, record_of, refusal, rewrite, train_on
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.privacy.accounting import Spent, compose
from dpclip.privacy.composition import Run, left_out, total
from dpclip.privacy.events import Gaussian, PoissonGaussian
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.release.verify import verify

hub, release = releases.hub, releases.release  # fixtures


def epsilon_after(*steps):
    return compose([PoissonGaussian(0.375, 1.0, count) for count in steps], 1e-5).epsilon


def test_runs_compose_at_the_last_delta_as_an_independent_accountant_says():
    first = Run(True, None, False, 1e-5, (Gaussian(3.0), PoissonGaussian(0.1, 1.5, 10)))
    guarantee = total([first, Run(True, None, False, 1e-6, (PoissonGaussian(0.3, 2.0, 5),))])
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3).compose(dp.GaussianDpEvent(3.0))
    accountant.compose(dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(1.5)), 10)
    accountant.compose(dp.PoissonSampledDpEvent(0.3, dp.GaussianDpEvent(2.0)), 5)
    assert guarantee.delta == 1e-6 and 0 <= guarantee.epsilon - accountant.get_epsilon(1e-6) < 0.02


def test_the_total_is_that_of_the_most_exposed_unit(monkeypatch):
    """Against every way that a unit can be in the runs, with an accountant that counts steps."""
    monkeypatch.setattr("dpclip.privacy.composition.compose", lambda es, _: Spent(sum(e.steps for e in es), "steps"))
    chance = random.Random(0)
    for _ in range(300):
        runs = [
            Run(
                private=chance.random() < 0.9,
                unit_column=chance.choice([None] * 9 + ["patient"]),
                disjoint=chance.random() < 0.4,
                delta=chance.choice([1e-5, 1e-6]),
                events=(PoissonGaussian(0.5, 1.0, chance.randint(1, 99)),),
            )
            for _ in range(chance.randint(1, 5))
        ]
        subsets = ([r for r, i in zip(runs, ins, strict=True) if i] for ins in product([0, 1], repeat=len(runs)))
        possible = [subset for subset in subsets if subset and not any(run.disjoint for run in subset[1:])]
        exposed = [s for s in possible if any(not r.private or r.unit_column != runs[-1].unit_column for r in s)]
        guarantee = total(runs)
        assert (guarantee is None) == any(runs[-1] in subset for subset in exposed)
        if guarantee:
            uncovered = {run for subset in exposed for run in subset}
            assert {runs[place] for place in left_out(runs)} == uncovered
            costs = [sum(run.events[0].steps for run in s) for s in possible if not uncovered & set(s)]
            assert guarantee.epsilon >= max(costs) and (uncovered or guarantee.epsilon == max(costs))


def test_training_on_inherits_the_ledger_and_the_card_shows_the_total(release, rows, tmp_path, caplog):
    second = train_on(release, rows, tmp_path / "second").train()
    assert "total of all 2 runs" in caplog.text
    assert second.epsilon == epsilon_after(2, 2) > record_of(release)["epsilon"] == epsilon_after(2)
    assert f"| **Total** | | | | **{second.epsilon}** |" in card_of(second.model_folder)
    assert verify(second.model_folder).record["events"] == record_of(release)["events"] * 2
    rewrite(second.model_folder, runs=second.privacy["runs"][1:])
    with pytest.raises(UserError, match="events are not those of its runs"):
        verify(second.model_folder)


def test_the_ledger_goes_wherever_the_weights_go(release, rows, tmp_path):
    AutoModel.from_pretrained(release).save_pretrained(tmp_path / "copy")
    AutoProcessor.from_pretrained(release).save_pretrained(tmp_path / "copy")
    second = train_on(tmp_path / "copy", rows, tmp_path / "second")
    assert second.train().epsilon == epsilon_after(2, 2)
    assert train_on(second.model, rows, tmp_path / "third").train().epsilon == epsilon_after(2, 2, 2)


def test_disjoint_units_give_the_larger_epsilon_and_delta(release, rows, tmp_path):
    result = train_on(release, rows, tmp_path / "run", disjoint_units=True, steps=1, delta=1e-4).train()
    assert (result.epsilon, result.privacy["delta"]) == (epsilon_after(2), 1e-4)
    assert verify(result.model_folder) and "the publisher declares" in card_of(result.model_folder)


def test_an_ancestor_without_a_guarantee_voids_it_unless_disjoint(trainer, rows, tmp_path, caplog):
    base = trainer(method="nonprivate").train().model_folder
    void = train_on(base, rows, tmp_path / "void").train()
    assert void.epsilon is None and "the base model was tuned without one" in caplog.text
    assert "\n**This model has NO privacy guarantee.**" in card_of(void.model_folder)
    assert train_on(void.model_folder, rows, tmp_path / "still").train().epsilon is None
    apart = train_on(base, tiny.dataset(32, start=300), tmp_path / "apart", disjoint_units=True).train().model_folder
    assert verify(apart).record["epsilon"] == epsilon_after(2) and "**The data of run 1**" in card_of(apart)


def test_another_kind_of_unit_is_refused_before_training(release, rows, tmp_path):
    forge(release, '"unit_column": null', '"unit_column": "patient"')
    with pytest.raises(UserError, match=r"value of `patient`.*one image.*--disjoint-units"):
        train_on(release, rows, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_images_are_told_apart_by_the_ancestors_rule_alone(release, rows, tmp_path):
    assert record_of(release)["image_key"] == "bytes"
    with pytest.raises(UserError, match=r"another definition of a unit.*--image-key bytes"):
        train_on(release, rows, tmp_path / "run", image_key="path")
    first = Run.from_json(record_of(release))
    unstated = Run.from_json({name: value for name, value in record_of(release).items() if name != "image_key"})
    assert unstated.image_key == "path" and total([unstated, first]) is None


@pytest.mark.parametrize(("disjoint", "units"), [(False, 32), (True, 44)])
def test_a_continued_models_card_counts_the_units_of_all_its_runs(release, tmp_path, disjoint, units):
    few = tiny.dataset(12, start=300)
    folder = train_on(release, few, tmp_path / "run", declared_units=12, disjoint_units=disjoint).train().model_folder
    assert f"{units} images, or more, that" in card_of(folder) and f"units: {units}" in card_of(folder)
    stated = verify(folder).record
    assert (stated["units"], [run["units"] for run in stated["runs"]]) == (units, [32, 12])
    rewrite(folder, units=12)
    with pytest.raises(UserError, match=f"its runs give {units}"):
        verify(folder)


def test_a_unit_column_is_on_the_card_and_composes_with_itself(models, rows, tmp_path):
    data = rows.add_column("patient", [f"PLANTED-{number}" for number in range(len(rows))])
    first = train_on(models["clip"], data, tmp_path / "first", unit_column="patient").train().model_folder
    second = train_on(first, data, tmp_path / "second", unit_column="patient").train().model_folder
    stated = verify(second).record
    assert (stated["unit"], stated["unit_column"], stated["epsilon"]) == ("patient", "patient", epsilon_after(2, 2))
    assert "32 values of `patient`" in card_of(second) and b"PLANTED" not in b"".join(files_in(second).values())


@pytest.mark.parametrize(
    ("file", "old", "new"), [("config.json", '"steps": 2', '"steps": 1'), ("privacy.json", '"events"', '"evens"')]
)
def test_a_damaged_ledger_is_never_taken_for_none(release, rows, tmp_path, file, old, new):
    forge(release, old, new, [file])
    with pytest.raises(UserError, match="Restore the file"):
        train_on(release, rows, tmp_path / "run")


class Crash(Exception):
    pass


def crash_in_step(number, run, monkeypatch):
    release_sums = ClippingMechanism.release_

    def release_or_crash(mechanism, sums):
        if mechanism.steps_charged == number:
            raise Crash
        release_sums(mechanism, sums)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(ClippingMechanism, "release_", release_or_crash)
        run.train()


def test_weights_that_a_crash_left_half_tuned_have_no_guarantee(trainer, rows, tmp_path, monkeypatch):
    crash_in_step(2, run := trainer(tune="full"), monkeypatch)
    assert train_on(run.model, rows, tmp_path / "next").train().epsilon is None


@pytest.mark.parametrize("tune", ["lora", "head", "full"])
def test_a_checkpoint_is_released_with_the_epsilon_of_the_whole_ledger(
    cli, hub, release, rows, tmp_path, monkeypatch, tune
):
    run = train_on(None, rows, tmp_path / "run", model=release, tune=tune, steps=5, checkpoint_every=1)
    crash_in_step(2, run, monkeypatch)
    status, out, _ = cli("export", tmp_path / "run", "--output", tmp_path / "early", "--json")
    assert status == 0 and json.loads(out)["epsilon"] == epsilon_after(2, 2)
    assert "checkpoint after step 1" in card_of(tmp_path / "early")
    assert cli("push", tmp_path / "early", "--repo", "org/early")[0] == 0 == cli("verify", "org/early")[0]
    run._engine.tuning.merge()
    exported = load_file(tmp_path / "early/model.safetensors")
    torch.testing.assert_close(exported, {name: run.model.state_dict()[name].cpu() for name in exported})


@pytest.mark.parametrize("public", [False, True])
def test_an_export_of_a_finished_run_has_its_scores_only_if_public(cli, trainer, models, tmp_path, public):
    model = trainer(held_out=tiny.dataset(6, 50), eval_public=public).train().model_folder
    assert cli("export", model.parent, "--model", models["siglip"], "--output", tmp_path / "again")[0] == 0
    assert files_in(tmp_path / "again") == files_in(model) and (record_of(model)["scores"] is not None) == public


def test_an_export_refuses_what_would_make_it_false(cli, trainer, models, tmp_path, monkeypatch):
    run, target = tmp_path / "run", tmp_path / "early"
    assert "no checkpoint" in refusal(cli("export", run, "--output", target))
    crash_in_step(3, trainer(output=run, steps=5, insecure_seed=0), monkeypatch)
    assert "--model" in refusal(cli("export", run, "--output", target))
    assert "not the base model" in refusal(cli("export", run, "--output", target, "--model", models["siglip2"]))
    command = ["export", run, "--model", models["siglip"], "--output"]
    assert "the run's own" in refusal(cli(*command, run / "model"))
    assert "nothing is overwritten" in refusal(cli(*command, run))
    assert "NO privacy guarantee" in cli(*command, tmp_path / "seeded")[1]
    ledger = run / "private/ledger.json"
    ledger.write_text(ledger.read_text().replace('"steps": 3', '"steps": 1'))
    assert json.loads(cli(*command, tmp_path / "behind", "--json")[1])["events"][0]["steps"] == 2
    ledger.unlink()
    assert "Restore its ledger" in refusal(cli(*command, target)) and not target.exists()


def test_resuming_needs_the_same_ancestors(release, rows, tmp_path, monkeypatch):
    crash_in_step(2, train_on(release, rows, tmp_path / "run"), monkeypatch)
    forge(release, '"steps": 2', '"steps": 1')
    with pytest.raises(UserError, match="base model's ledger"):
        train_on(release, rows, tmp_path / "run", resume=True)


def test_of_two_trainers_on_one_model_object_only_the_later_trains(models, rows, tmp_path):
    """Else the later one would release the earlier one's tuning under its own ε, and cache it as the base's."""
    model = transformers.AutoModel.from_pretrained(models["siglip"])
    settings = {"tune": "head", "noise_multiplier": 1.0, "steps": 1}
    held_out = tiny.dataset(8, start=100)
    first, second = (DPTrainer(model, DPConfig(output=tmp_path / name, **settings), rows, held_out) for name in "ab")
    for call in (first.train, first.evaluate):
        with pytest.raises(UserError, match="same model object"):
            call()
    assert second.train().epsilon and not (tmp_path / "a").exists()
