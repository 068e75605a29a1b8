"""`dpclip eval` with a budget."""

import json

import pytest
import tiny
from google_accountant import google_epsilon
from releases import refusal, release  # noqa: F401

from dpclip import DPConfig, UserError
from dpclip.evaluation import evaluate_model
from dpclip.privacy.account import Account
from dpclip.privacy.events import event_from_json


@pytest.fixture
def scored(cli, models, parquet, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))

    def run(task, *flags):
        flags = ("--labels", labels, *flags) if task == "zeroshot" else flags
        status, out, err = cli("eval", task, "--model", models["clip"], "--data", parquet, *flags, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(("task", "metric"), [("retrieval", "mean_recall@1"), ("zeroshot", "acc1")])
def test_scores_come_with_intervals_and_their_own_guarantee(scored, models, task, metric):
    result = scored(task, "--epsilon", 2, "--baseline", models["siglip"])
    privacy = result["privacy"]
    assert 1.98 < google_epsilon(list(map(event_from_json, privacy["events"])), 1e-5) <= privacy["epsilon"] <= 2
    assert set(result["metrics"]) == set(result["baseline"]) == set(result["intervals"]) >= {metric}
    assert len({scored(task, "--epsilon", 2)["n"] for _ in range(6)}) > 1
    assert not scored(task, "--epsilon", 2, "--insecure-seed", 0)["privacy"]["private"]


def test_with_little_noise_each_model_has_its_exact_score(scored, models):
    exact, noisy = (scored("zeroshot", "--baseline", models["siglip"], *flags) for flags in ([], ["--epsilon", 1e4]))
    assert noisy["n"] == 12 and "privacy" not in exact
    for key in ("metrics", "baseline"):
        assert noisy[key]["acc1"] == pytest.approx(exact[key]["acc1"], abs=0.01)
    assert scored("zeroshot", "--epsilon", 1e4, "--unit-column", "colour")["n"] == 4


def test_the_total_with_a_tuned_model_is_given(cli, scored, release, models, parquet):  # noqa: F811
    own = json.loads((release / "privacy.json").read_text())["epsilon"]
    flags = ["--epsilon", 1, "--model", release, "--baseline", models["clip"]]
    assert own < scored("retrieval", *flags)["privacy"]["with_models"]["epsilon"] < own + 1
    assert scored("retrieval", *flags, "--disjoint-units")["privacy"]["with_models"]["epsilon"] == own
    twins = scored("retrieval", *flags, "--baseline", release)["privacy"]["with_models"]["epsilon"]
    assert twins > scored("retrieval", *flags)["privacy"]["with_models"]["epsilon"]  # equal records may be two runs
    assert "Together with the dpclip models" in cli("eval", "retrieval", "--data", parquet, *flags)[1]
    assert "same --unit-column" in refusal(
        cli("eval", "retrieval", "--data", parquet, *flags, "--unit-column", "colour")
    )


def test_an_account_pays(cli, scored, models, parquet, tmp_path):
    cli("account", "open", account := tmp_path / "account", "--epsilon", 3)
    for budget in (["--share", 0.5], ["--epsilon", 1]):
        privacy = scored("retrieval", "--account", account, *budget)["privacy"]
        assert (privacy["epsilon"], privacy["account"]) == (3, {"epsilon": 3, "delta": 1e-5})
        assert [event.to_json() for event in Account(account).entries[-1].books["run"]] == privacy["events"]
    used, flags = Account(account).used, ["--model", models["clip"], "--data", parquet, "--account", account]
    assert 0.6 < used < 0.7
    assert "does not fit" in refusal(cli("eval", "retrieval", *flags, "--share", 0.5))
    assert "no guarantee" in refusal(cli("eval", "retrieval", *flags))
    assert "no private scores" in refusal(cli("eval", "probe", *flags, "--share", 0.1))
    assert Account(account).used == used


def test_classes_must_be_public(cli, models, rows, tmp_path):
    rows.add_column("kind", ["secret", "other"] * 16).to_parquet(table := tmp_path / "table.parquet")
    flags = ["--model", models["clip"], "--data", table, "--label-column", "kind", "--epsilon", 1]
    assert "--labels" in refusal(cli("eval", "zeroshot", *flags))


def test_the_budget_of_a_training_config_is_not_spent_on_scores(models, parquet):
    with pytest.raises(UserError, match="takes an EvalConfig"):
        evaluate_model("retrieval", DPConfig(model=models["clip"], data=parquet, epsilon=8))
