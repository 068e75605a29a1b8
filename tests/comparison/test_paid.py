"""A sweep that an account pays for."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import releases
import tiny
from huggingface_hub import ModelCard

from dpclip import UserError
from dpclip.comparison import CompareConfig, compare
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.training.engine import Engine

hub = releases.hub  # a fixture
ROOT = Path(__file__).parents[2]


@pytest.fixture
def account(tmp_path):
    return Account.create(tmp_path / "account", Cap(8.0, 1e-5), None).folder


@pytest.fixture
def sweep(models, parquet, account, tmp_path):
    settings = {"model": models["clip"], "data": parquet, "output": tmp_path / "sweep", "account": account}
    settings |= {"share": 0.4, "methods": ["anchored", "gcl"], "rate_factors": [1, 3], "steps": 2}
    return lambda **changes: compare(CompareConfig(**settings | changes))


def test_the_candidates_divide_the_share_and_the_best_can_be_trained(sweep, cli, account, models, parquet, tmp_path):
    result, books = sweep(), Account(account)
    [entry] = books.entries
    costs = {name: books.cap.room.cost(events) / books.cap.room.size for name, events in entry.books.items()}
    assert 0.395 < books.used <= 0.4 and not entry.is_open and entry.count.kind == "laplace"
    assert [costs[f"candidate-{n}"] for n in range(1, 5)] == pytest.approx([0.095] * 4, abs=0.002)
    assert result.best["score"] == max(run["score"] for run in result.runs) and result.best["flags"] in str(result)
    assert json.loads(json.dumps(result.to_json()))["privacy"]["epsilon"] == 8
    assert sweep().runs == result.runs and Account(account).used == books.used
    flags = ["--model", models["clip"], "--data", parquet, "--account", account, "--output", tmp_path / "run"]
    assert cli("train", *flags, "--share", 0.6, "--steps", 2, *shlex.split(result.best["flags"]))[0] == 0


def test_the_manual_leads_from_an_account_to_a_pushed_card(cli, hub, models, tmp_path, monkeypatch, capsys):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/accounts.md").read_text("utf-8"), re.S)[1]
    script = script.replace("\\\n", " ").replace("google/siglip-base-patch16-224", str(models["siglip"]))
    monkeypatch.chdir(tmp_path)
    Path("my-data").mkdir()
    tiny.dataset(120).add_column("patient", [row // 2 for row in range(120)]).to_parquet("my-data/train.parquet")
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in script.splitlines())):
        if program == "python":
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(str(ROOT / words[0]), run_name="__main__")
            out = capsys.readouterr().out
            assert out.count("--rate-factor") == 5 and "Best: --method" in out
        else:
            status, out, err = cli(*words)
            assert status == 0, err
            assert words[0] != "plan" or "This job fits" in out
    card = ModelCard(hub.repos["my-org/my-model"].files["README.md"].decode())
    assert "ε = 8.0" in card.text and "These scores are noisy" in card.text and card.data.eval_results


def test_the_defaults_leave_out_what_has_no_guarantee_and_an_epsilon_is_a_share(sweep, account):
    result = sweep(methods=CompareConfig.methods, rate_factors=[1], share=None, epsilon=2)
    assert [run["label"] for run in result.runs] == ["anchored", "gcl", "batch"]
    assert Account(account).used == pytest.approx(Cap(8.0, 1e-5).share_for_epsilon(2), rel=0.01)


def test_an_ancestor_that_the_account_did_not_pay_for_is_added(sweep, trainer):
    base = trainer("clip").train().model_folder
    assert sweep(model=base, methods=["gcl"], rate_factors=[1]).privacy["epsilon"] > 8.5


def test_a_crashed_candidate_is_paid_for_once_even_by_a_copy(sweep, account, tmp_path, monkeypatch):
    update = Engine._update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "_update", lambda one, sums: 1 / 0 if one.config.method == "gcl" else update(one, sums))
        sweep()
    copy = shutil.copytree(tmp_path / "sweep", tmp_path / "copy")
    with pytest.raises(UserError, match="the candidates"):
        sweep(rate_factors=[1, 2])
    assert [run["score"] is None for run in sweep().runs] == [False, False, True, False]
    with pytest.raises(UserError, match="finished or was refunded"):
        sweep(output=copy)
    assert len(Account(account).entries) == 1 and Account(account).used < 0.36


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"share": None, "epsilon": 9}, "does not fit"),
        ({"methods": ["gcl", "nonprivate"]}, "no guarantee"),
        ({"epsilons": [1]}, "divide one --share"),
        ({"seeds": 2}, "runs once"),
        ({"units": 10}, "would depend on the others"),
        ({"negatives": "classes"}, "--label-column"),
        ({"batch_size": 99}, "--batch-size"),
        ({"unit_column": "colour"}, "another definition of a unit"),
    ],
)
def test_refusals_spend_nothing(sweep, account, settings, message):
    with pytest.raises(UserError, match=message):
        sweep(**settings)
    assert not Account(account).entries


def test_a_restored_account_that_lacks_the_sweep_is_refused(sweep, account):
    backup = (account / "account.json").read_bytes()
    sweep(rate_factors=[1])
    (account / "account.json").write_bytes(backup)
    with pytest.raises(UserError, match="older copy"):
        sweep(rate_factors=[1])
