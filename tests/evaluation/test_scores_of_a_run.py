"""`dpclip eval` on a model that dpclip trained: whose units are scored, and who pays."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import tiny
from google_accountant import google_epsilon
from releases import record_of, refusal

from dpclip.privacy.account import Account
from dpclip.privacy.events import event_from_json

BY_PATIENT = ("--unit-column", "patient")


def people(count, start=0):
    return tiny.dataset(count, start).add_column("patient", [f"k{(start + row) // 3}" for row in range(count)])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people(36).to_parquet("train.parquet")
    people(24, start=102).to_parquet("other.parquet")


@pytest.fixture
def train(done, models):
    steps = ["--steps", 1, "--tune", "head", "--declared-units", 12, "--epsilon", 2, "--output", "run"]
    return lambda *flags: done("train", "--model", models["clip"], "--data", "train.parquet", *steps, *flags)


@pytest.fixture
def paid(done, train):
    done("account", "open", "account", "--epsilon", 8, *BY_PATIENT)
    train(*BY_PATIENT, "--eval-data", "other.parquet", "--account", "account")


@pytest.mark.parametrize("unit", [BY_PATIENT, ("--unit-pattern", r"(k\d+)/")])
def test_held_out_rows_without_the_runs_unit_get_no_private_scores(cli, done, train, unit):
    def with_paths(rows, folder_of):
        paths = [f"{folder_of(row)}/{number}.png" for number, row in enumerate(rows)]
        for path, row in zip(paths, rows, strict=True):
            Path(path).parent.mkdir(exist_ok=True)
            row["image"].save(path)
        return rows.remove_columns("image").add_column("image", paths)

    with_paths(people(36), lambda row: row["patient"]).to_parquet("train.parquet")
    with_paths(people(24, 102), lambda row: "scans").remove_columns("patient").to_parquet("other.parquet")
    done("account", "open", "account", "--epsilon", 8, *unit)
    train(*unit, "--eval-data", "other.parquet", "--accept", "held-out-key")
    command = ["eval", "retrieval", "--run", "run", "--accept", "held-out-key"]
    for budget in (["--epsilon", 1], ["--account", "account", "--share", 0.1]):
        assert "each row's unit" in refusal(cli(*command, *budget))
    assert not Account("account").entries and done("eval", "retrieval", "--run", "run")["n"] == 24


def test_private_scores_count_the_runs_units_and_leave_out_those_it_trained_on(done, train):
    people(24, start=30).to_parquet("other.parquet")
    train(*BY_PATIENT, "--eval-data", "other.parquet")
    assert done("eval", "retrieval", "--run", "run", "--epsilon", 1e4)["n"] == 6
    assert done("eval", "retrieval", "--run", "run")["units"] == 6


def test_the_account_that_paid_for_a_run_pays_for_its_scores(done, paid, models):
    shutil.copytree(models["clip"], "base")
    for scored in (
        ("--run", "run"),
        ("--run", "run", "--disjoint-units"),
        ("--model", "run/model", "--data", "other.parquet", *BY_PATIENT),
        ("--model", "base", "--baseline", "run/model", "--data", "other.parquet", *BY_PATIENT),
        ("--run", "run", "--model", "base"),
    ):
        before = Account("account")
        privacy = done("eval", "retrieval", *scored, "--epsilon", 1)["privacy"]
        after = Account("account")
        assert len(after.entries) == len(before.entries) + 1 and after.used > before.used, scored
        assert [event.to_json() for event in after.entries[-1].books["run"]] == privacy["events"]
        assert (privacy["epsilon"], privacy["account_id"]) == (8, after.id)


def test_scores_that_their_account_cannot_pay_for_are_refused(cli, done, paid):
    command = ["eval", "retrieval", "--run", "run", "--epsilon"]
    done("account", "open", "second", "--epsilon", 8, *BY_PATIENT)
    assert "does not fit" in refusal(cli(*command, 8.5))
    assert "no guarantee" in refusal(cli(*command, 1, "--insecure-seed", 0))
    for flags in ([], ["--disjoint-units"]):
        assert "Name that account" in refusal(cli(*command, 1, "--account", "second", *flags))
    Path("account").rename("moved")
    assert "Name that account" in refusal(cli(*command, 1))
    assert (len(Account("moved").entries), Account("second").entries) == (1, [])
    done(*command, 1, "--account", "moved")
    assert len(Account("moved").entries) == 2


def test_a_copy_of_a_paid_model_needs_its_account_or_other_data(cli, done, paid):
    shutil.copytree("run/model", "elsewhere/copy")
    command = ["eval", "retrieval", "--model", "elsewhere/copy", "--data", "other.parquet", *BY_PATIENT, "--epsilon", 1]
    assert "--disjoint-units" in refusal(cli(*command))
    assert done(*command, "--disjoint-units")["privacy"]["epsilon"] <= 1 and len(Account("account").entries) == 1
    assert done(*command, "--account", "account")["privacy"]["with_models"]["epsilon"] == 8


@pytest.mark.parametrize("command", [("eval", "retrieval", "--epsilon", 1, "--run"), ("export", "--output", "again")])
def test_a_restored_account_is_first_charged_for_the_run(done, train, command):
    done("account", "open", "account", "--epsilon", 8, *BY_PATIENT)
    backup = Path("account/account.json").read_bytes()
    train(*BY_PATIENT, "--eval-data", "other.parquet", "--account", "account")
    [entry] = Account("account").entries
    Path("account/account.json").write_bytes(backup)
    done(*command, "run")
    assert Account("account").entries[0].books == entry.books


def test_the_total_with_a_model_has_every_earlier_score(done, train):
    train(*BY_PATIENT, "--eval-data", "other.parquet")
    stated, by_model = record_of(Path("run/model")), ("--model", "run/model", "--data", "other.parquet", *BY_PATIENT)
    events = stated["events"]
    for scored in (("--run", "run"), by_model, ("--run", "run")):
        privacy = done("eval", "retrieval", *scored, "--epsilon", 2)["privacy"]
        events = [*events, *privacy["events"]]
        exact = google_epsilon(list(map(event_from_json, events)), privacy["with_models"]["delta"])
        assert exact <= privacy["with_models"]["epsilon"] < exact + 0.1 and privacy["epsilon"] <= 2


def test_the_total_has_the_scores_of_a_models_ancestors(done, train):
    train(*BY_PATIENT, "--eval-data", "other.parquet")
    done("eval", "retrieval", "--run", "run", "--epsilon", 6)
    for base, child in (("run", "child"), ("child", "grandchild")):
        train(*BY_PATIENT, "--model", f"{base}/model", "--output", child)
    flags = ["--model", "grandchild/model", "--data", "other.parquet", *BY_PATIENT, "--epsilon", 1]
    together = done("eval", "retrieval", *flags)["privacy"]["with_models"]
    assert together["epsilon"] > 7 and together["earlier_scores"]


@pytest.mark.parametrize("scores", [(), ("--private-scores",)])
def test_exact_scores_of_the_training_file_are_of_its_held_out_part(done, train, scores):
    held_out = train(*BY_PATIENT, "--eval-fraction", 0.4, *scores)["tuned"]
    for flags in ([], BY_PATIENT):
        result = done("eval", "retrieval", "--model", "run/model", "--data", "train.parquet", *flags)
        assert result["metrics"] == {name: held_out[name] for name in result["metrics"]}
        assert result["n"] < 36 and result["trained_on"] is False


def test_a_models_own_training_units_give_no_verdict_and_are_not_disjoint(cli, done, train, models):
    train(*BY_PATIENT)
    command = ["eval", "retrieval", "--model", "run/model", "--baseline", models["clip"], "--data", "train.parquet"]
    assert done(*command)["trained_on"] is True
    assert "trained on these units" in (text := cli(*command)[1]) and "the baseline" not in text
    assert "--disjoint-units is untrue" in refusal(cli(*command, *BY_PATIENT, "--epsilon", 1, "--disjoint-units"))


@pytest.mark.parametrize("budget", [(), ("--epsilon", 1)])
def test_scored_keys_pass_the_checks_of_training_keys(cli, done, models, budget):
    tiny.dataset(8).add_column("patient", ["017", "17", *"abcdef"]).to_parquet("twins.parquet")
    command = ["eval", "retrieval", "--model", models["clip"], "--data", "twins.parquet", *BY_PATIENT, *budget]
    assert "--accept key-spelling" in refusal(cli(*command))
    assert "key-spelling" not in json.dumps(done(*command, "--accept", "key-spelling"))


def test_json_names_no_local_folder(done, train, tmp_path):
    train(*BY_PATIENT, "--eval-data", tmp_path / "other.parquet")
    by_path = ("--model", tmp_path / "run/model", "--data", tmp_path / "other.parquet", *BY_PATIENT)
    for scored, budget in product([("--run", tmp_path / "run"), by_path], [(), ("--epsilon", 1)]):
        result = done("eval", "retrieval", *scored, *budget)
        assert "/" not in json.dumps(result) and result["dataset"] == (None if budget else "other.parquet")
