"""What dpclip 0.1 stored. That release wrote every file in `format_1/`: never write them again.

Each run there crashed in the fourth of its six steps. `classifier` is prototypes on a tuned model.
"""

import json
import shutil
from pathlib import Path

import pytest
from releases import card_of, files_in, forge, record_of, refusal
from safetensors.torch import load_file

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.config.file import read_settings
from dpclip.release.verify import verify

SAMPLES, EXACT = Path(__file__).parents[1] / "format_1", "exact number of units was published"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))


def ledger_of(run):
    return json.loads(Path(run, "private/ledger.json").read_text())["events"]


def resume(cli, run):
    return cli("train", "--config", f"{run}/private/config.yaml", "--resume", "--precision", "fp32", "--json")


@pytest.mark.parametrize("folder", [SAMPLES / "classifier", SAMPLES.with_name("frozen_release")])
def test_a_model_verifies_and_is_told_what_its_epsilon_did_not_cover(cli, folder):
    status, out, _ = cli("verify", folder)
    assert status == 0 and all(words in out for words in (EXACT, "bf16", "how the others were read"))
    report = json.loads(cli("verify", folder, "--json")[1])
    assert report["epsilon"] == record_of(folder)["epsilon"] and len(report["not_covered"]) == 3


def test_an_exponential_draw_no_longer_forces_the_steps_into_rdp():
    verified = verify("classifier")
    assert (verified.record["epsilon"], verified.record["accountant"]) == (4.525, "rdp")
    assert verified.recomputed_epsilon == pytest.approx(3.997 + 0.1, abs=0.002)


def test_a_config_loads():
    config = DPConfig(**read_settings("anchored/private/config.yaml", DPConfig))
    assert (config.method, config.epsilon, config.steps, config.declared_units) == ("anchored", 4, 6, None)


@pytest.mark.parametrize("run", ["gcl", "anchored", "logit"])
def test_an_interrupted_run_resumes_at_its_own_plan_and_its_card_warns(cli, run):
    *sketch, steps = ledger_of(run)
    status, out, errors = resume(cli, run)
    assert status == 0, errors
    assert (json.loads(out)["steps_lost"], ledger_of(run)) == (1, [*sketch, steps | {"steps": 6}])
    verified = verify(f"{run}/model")
    stated = [verified.record[name] for name in ("format_version", "units", "count")]
    assert stated == [3, 24, {"kind": "exact"}] and 3.99 < verified.record["epsilon"] <= 4
    assert verified.not_covered and EXACT in card_of(Path(run, "model"))


def test_resuming_starts_from_the_stored_weights_and_moments(monkeypatch):
    stored, seen = load_file("gcl/private/checkpoint.safetensors"), []

    def look(optimizer):
        seen.extend(tensor.sum().item() for p, state in optimizer.state.items() for tensor in (p, *state.values()))
        raise KeyboardInterrupt

    monkeypatch.setattr("torch.optim.AdamW.step", look)
    with pytest.raises(KeyboardInterrupt):
        DPTrainer(args=DPConfig(**read_settings("gcl/private/config.yaml", DPConfig) | {"resume": True})).train()
    assert sorted(seen) == pytest.approx(sorted(tensor.sum().item() for tensor in stored.values()))


def test_a_run_whose_data_is_now_read_otherwise_exports_and_says_why_it_cannot_resume(cli):
    before = files_in(Path("misread"))
    message = refusal(resume(cli, "misread"))
    assert "dpclip 0.1 started this run" in message and "dpclip export" in message
    assert files_in(Path("misread")) == before
    assert cli("export", "misread", "--output", "early")[0] == 0
    assert verify("early").record["events"][0]["steps"] == 4 and EXACT in card_of(Path("early"))


@pytest.mark.parametrize("run", ["gcl", "anchored"])
def test_an_older_ledger_beside_a_checkpoint_never_lowers_epsilon(cli, run):
    ledger = Path(run, "private/ledger.json")
    ledger.write_text(ledger.read_text().replace('"steps": 4', '"steps": 1'))
    outcome = cli("export", run, "--output", "early")
    if run == "gcl":
        assert verify("early").record["events"][0]["steps"] == 3
    else:
        assert "rolled back" in refusal(outcome) and "rolled back" in refusal(resume(cli, run))


def test_a_descendant_carries_the_warning(cli):
    command = ["train", "--model", "classifier", "--data", "pairs.parquet", "--tune", "head", "--steps", 1]
    status, _, errors = cli(*command, "--noise-multiplier", 5, "--output", "next")
    assert status == 0 and "dpclip 0.1 trained the base model" in errors
    assert verify("next/model").not_covered and "run 1 and 2 below" in card_of(Path("next/model"))
    assert record_of(Path("next/model"))["runs"][:2] == record_of(Path("classifier"))["runs"]
    forge(Path("next/model"), EXACT, "count is known", ["README.md"])
    with pytest.raises(UserError, match=EXACT):
        verify("next/model")


@pytest.mark.parametrize("run", ["gcl", "anchored"])
def test_nor_does_an_older_ledger_beside_a_log(cli, run):
    with Path(run, "private/steps.jsonl").open("a") as log:
        log.writelines(json.dumps({"format_version": 1, "step": step}) + "\n" for step in (4, 5))
    outcome = cli("export", run, "--output", "early")
    assert verify("early").record["events"][0]["steps"] == 5 if run == "gcl" else "rolled back" in refusal(outcome)


def test_no_account_adopts_an_exact_count(cli, done):
    done("account", "open", "new", "--epsilon", 50, "--image-key", "path")
    run = min(path.parents[1] for path in Path().glob("*/private/ledger.json"))
    assert "exact number of units" in refusal(cli("account", "adopt", "new", run))
