"""Jobs that an account pays for, as a user runs them."""

import json
import logging
import random
import re
import shutil
import signal
import time
from pathlib import Path

import launching
import pytest
import tiny
from releases import card_of, forge, record_of, refusal, train_on
from transformers import TrainerCallback

from dpclip import DPConfig, DPTrainer, PrototypeConfig, UserError, build_prototypes
from dpclip.methods import METHODS
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap, compose
from dpclip.privacy.events import event_from_json
from dpclip.release.verify import verify

CAP = Cap(8.0, 1e-5)


@pytest.fixture
def account(cli, tmp_path):
    assert cli("account", "open", tmp_path / "account", "--epsilon", 8)[0] == 0
    return tmp_path / "account"


@pytest.fixture
def shown(cli, account):
    return lambda: json.loads(cli("account", "show", account, "--json")[1])


@pytest.fixture
def paid(account):
    return {"account": account, "share": 0.25, "noise_multiplier": None, "declared_units": None}


@pytest.fixture
def command(models, parquet, account):
    sizes = ["--method", "gcl", "--tune", "head", "--batch-size", 8, "--precision", "fp32"]
    return ["train", "--model", models["clip"], "--data", parquet / "train.parquet", "--account", account, *sizes]


def cost_of(privacy):
    events, count = list(map(event_from_json, privacy["events"])), privacy["count"].get("epsilon", 0)
    return CAP.room.cost(events, count) / CAP.room.size


def steps_in(entry):
    return sum(event.get("steps", 0) for event in entry["events"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "anchored"},
        {"method": "anchored", "tune": "lora+head", "steps": 4},
        {"method": "logit"},
        {"selective_release": True},
    ],
)
def test_a_share_is_spent_and_the_guarantee_is_the_cap(trainer, cli, paid, shown, settings):
    result = trainer(**paid | settings).train()
    privacy, books = record_of(result.model_folder), shown()
    assert (privacy["epsilon"], privacy["delta"], privacy["account"]) == (8, 1e-5, {"epsilon": 8, "delta": 1e-5})
    assert privacy["count"] == {"kind": "laplace", "epsilon": 0.04}
    assert 0.248 < books["used"] <= 0.25 and books["used"] == pytest.approx(cost_of(privacy))
    assert (books["epsilon"], books["delta"], books["order"]) == (8, 1e-5, 4)
    [entry] = books["entries"]
    assert (entry["run"], entry["units"], entry["open"]) == (str(result.model_folder.parent), privacy["units"], False)
    opening = card_of(result.model_folder).split("---\n\n")[1].partition("\n")[0]
    assert "ε = 8.0" in opening and "account" in opening
    assert privacy["membership_test"][0]["true_positive_rate"] == pytest.approx(0.335, abs=5e-4)
    assert privacy["account_orders"] == books["orders"] == [2, 4]
    assert "at order 4 past 4.91214, or at order 2 past 2.45607." in card_of(result.model_folder)
    status, out, _ = cli("verify", result.model_folder)
    assert status == 0 and "ε = 8.0" in out
    for file in ("README.md", "privacy.json", "config.json"):  # the history and the path are private
        assert str(paid["account"]) not in (result.model_folder / file).read_text()


@pytest.mark.parametrize(
    "budget", [{"epsilon": 1}, {"epsilon": 1, "declared_units": 30}, {"noise_multiplier": 2, "declared_units": 30}]
)
def test_other_budgets_are_charged_what_they_cost(trainer, paid, shown, budget):
    privacy = trainer(**paid | {"share": None} | budget).train().privacy
    assert privacy["epsilon"] == 8 and shown()["used"] == pytest.approx(cost_of(privacy))
    own = compose(list(map(event_from_json, privacy["events"])), 1e-5).epsilon + privacy["count"].get("epsilon", 0)
    assert "epsilon" not in budget or 0.9 < own <= 1


def test_a_reservation_does_not_show_the_exact_count(account):
    for budget in ({"epsilon": 2}, {"epsilon": 2, "declared_units": 90}):
        config = DPConfig(method="gcl", account=account, steps=3, batch_size=20, **budget)
        assert len({METHODS["gcl"](config, units).share for units in (100, 101)}) == 1


@pytest.mark.parametrize("variant", ["mean", "public", "probe"])
@pytest.mark.parametrize("budget", [{"share": 0.25}, {"epsilon": 1}])
def test_prototypes_pay_too(models, rows, account, shown, tmp_path, variant, budget):
    args = PrototypeConfig(output=tmp_path / "run", account=account, labels=[*tiny.COLOURS], variant=variant, **budget)
    candidates = tiny.dataset(6, start=200) if variant == "public" else None
    result = build_prototypes(models["clip"], args, rows, candidates=candidates)
    assert result.epsilon == 8 and shown()["used"] == pytest.approx(cost_of(result.privacy))
    assert "share" not in budget or 0.248 < shown()["used"] <= 0.25
    assert verify(result.model_folder).recomputed_epsilon == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epsilon", 8], "does not fit in the account .* Use --share 1 or less"),
        (["--share", 0.5, "--unit-column", "colour"], "another definition of a unit.* Drop --unit-column"),
        (["--share", 0.5, "--insecure-seed", 1], "no guarantee.* Drop --insecure-seed"),
        (["--share", 0.5, "--method", "nonprivate"], "no guarantee.* Drop --method nonprivate"),
        (["--noise-multiplier", 0], "no guarantee"),
        (["--noise-multiplier", 2], "add --declared-units"),
        ([], "Give --account a --share"),
        (["--share", 0.5, "--image-key", "path"], "another definition of a unit.* Use --image-key bytes"),
        (["--share", 0.5, "--delta", 1e-9], "Drop --delta"),
        (["--share", 25], "at most 1"),
        (["--share", 0.5, "--epsilon", 1], "not both"),
        (["--share", 0.5, "--account", "nowhere"], "dpclip account open"),
    ],
)
def test_refusals_spend_nothing(cli, command, shown, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        raise UserError(refusal(cli(*command, "--output", tmp_path / "run", *flags)))
    assert shown()["entries"] == [] and not (tmp_path / "run").exists()


def test_other_jobs_with_no_guarantee_are_refused(cli, trainer, rows, command, paid, shown, tmp_path):
    assert "no guarantee" in refusal(cli("audit", *command[1:], "--share", 0.1))
    base = trainer(method="nonprivate").train().model_folder
    with pytest.raises(UserError, match=r"tuned with no guarantee.*--disjoint-units"):
        train_on(base, rows, tmp_path / "next", **paid)
    assert shown()["entries"] == []


def test_an_account_with_too_large_a_delta_or_damage_is_refused(cli, command, account, tmp_path):
    cli("account", "open", tmp_path / "loose", "--epsilon", 8, "--delta", 0.1)
    flags = ["--share", 0.5, "--output", tmp_path / "run"]
    assert "lower --delta" in refusal(cli(*command, *flags, "--account", tmp_path / "loose"))
    assert "never changed" in refusal(cli("account", "open", account, "--epsilon", 99))
    (account / "account.json").write_text("{")
    for arguments in ([*command, *flags], ["account", "show", account]):
        assert "damaged" in refusal(cli(*arguments))
    assert not (tmp_path / "run").exists()


def test_plan_says_whether_a_job_fits(cli, trainer, account, paid, shown):
    trainer(**paid).train()
    for share, fits in ((0.75, True), (0.8, False)):
        values = json.loads(cli("plan", "--units", 1000, "--account", account, "--share", share, "--json")[1])
        assert (values["fits"], values["share"]) == (fits, share)
    following = shown()["next"]
    assert 0.75 <= following["share"] < 0.752
    assert "This job fits" in cli("plan", "--units", 1000, "--account", account, "--epsilon", following["epsilon"])[1]


def test_a_cap_counts_once_in_a_lineage_and_an_outside_run_is_added(trainer, rows, paid, tmp_path, caplog):
    second = train_on(trainer(**paid).train().model_folder, rows, tmp_path / "second", **paid).train()
    assert second.epsilon == verify(second.model_folder).recomputed_epsilon == 8 and "total of" not in caplog.text
    run = train_on(second.model_folder, rows, tmp_path / "third")
    announced = caplog.text
    third = run.train()
    assert third.epsilon == verify(third.model_folder).recomputed_epsilon > 8.5 and f"ε = {third.epsilon}" in announced
    assert "account" not in third.privacy and "all that their account ever pays for" in str(third)
    last = train_on(third.model_folder, rows, tmp_path / "last", **paid).train()
    assert last.epsilon == verify(last.model_folder).recomputed_epsilon == third.epsilon


class Watcher(TrainerCallback):
    def __init__(self):
        self.epsilons = set()

    def on_log(self, args, state, control, logs, **_):
        self.epsilons.add(logs["epsilon"])


@pytest.mark.parametrize("job", ["train", "prototypes"])
def test_a_paid_job_shows_no_epsilon_but_its_guarantee(trainer, rows, account, tmp_path, caplog, capsys, job):
    base, watcher = trainer("clip").train().model_folder, Watcher()
    settings = {"output": tmp_path / "next", "account": account, "share": 0.25, "declared_units": 32}
    caplog.set_level(logging.INFO, "dpclip")
    caplog.clear()
    capsys.readouterr()
    if job == "train":
        result = DPTrainer(base, DPConfig(steps=2, tune="head", **settings), rows, callbacks=[watcher]).train()
        assert watcher.epsilons == {result.epsilon}
    else:
        result = build_prototypes(base, PrototypeConfig(labels=rows.features["colour"].names, **settings), rows)
    shown = "\n".join([caplog.text, *capsys.readouterr(), str(result), str(verify(result.model_folder))])
    assert set(map(float, re.findall(r"ε [=≤] (\d+\.?\d*)", shown))) == {result.epsilon} and result.epsilon > 8.5


def test_a_plan_shows_the_cap_and_takes_no_other_delta(cli, account):
    command = ["plan", "--units", 90_000, "--account", account, "--share", 0.25, "--json"]
    values = json.loads(cli(*command, "--delta", 1e-5)[1])
    assert (values["epsilon"], values["delta"]) == (8, 1e-5) == (8, json.loads(cli(*command)[1])["delta"])
    assert "Drop --delta" in refusal(cli(*command, "--delta", 1e-9))


@pytest.mark.parametrize("job", [["prototypes", "--output", "run"], ["eval", "retrieval"]])
def test_no_job_takes_another_delta_than_its_accounts(cli, models, parquet, account, shown, monkeypatch, job):
    monkeypatch.chdir(account.parent)
    flags = ["--model", models["clip"], "--data", parquet, "--account", account, "--share", 0.2, "--delta", 1e-9]
    assert "Drop --delta" in refusal(cli(*job, *flags)) and not shown()["entries"]


def test_an_account_of_format_1_keeps_its_order_and_its_rule_and_a_run_its_delta(cli, tmp_path, monkeypatch):
    samples = Path(__file__).parents[1]
    monkeypatch.chdir(shutil.copytree(samples / "format_2", tmp_path / "samples"))
    shutil.copytree(samples / "format_1/base", "base")
    settings = Path("paid/private/config.yaml")
    settings.write_text(re.sub(r"(?m)^delta:.*\n", "", settings.read_text()) + "delta: 1.0e-06\n")
    assert cli("train", "--config", settings, "--resume")[0] == 0
    books, stated = json.loads(cli("account", "show", "account", "--json")[1]), verify("paid/model").record
    assert (books["orders"], books["image_key"], stated["image_key"], stated["delta"]) == ([4], "path", "path", 1e-5)
    assert "account_orders" not in stated and stated["membership_test"][0]["true_positive_rate"] > 0.99
    assert json.loads(Path("account/account.json").read_text())["format_version"] == 1


@pytest.fixture
def restored(trainer, stop, paid, account):
    """Runs a job to `step` or to its end. The account is then as it was before the job, or after its first step."""

    def run(backup, step=None):
        file, settings = account / "account.json", paid | {"share": 0.9, "steps": 6, "resume": True}
        before = file.read_bytes()
        folder = stop(1, signal.SIGTERM, **settings)
        older = before if backup == "before" else file.read_bytes()
        stop(step, signal.SIGTERM, **settings) if step else trainer(output=folder, **settings).train()
        [entry] = Account(account).entries
        file.write_bytes(older)
        return settings | {"output": folder}, entry

    return run


@pytest.mark.parametrize(("backup", "step"), [("before", None), ("during", None), ("before", 4), ("during", 4)])
def test_a_restored_account_is_charged_the_difference_on_resuming(trainer, restored, shown, backup, step):
    trainer(**restored(backup, step)[0]).train()
    [entry] = shown()["entries"]
    assert 0.895 < shown()["used"] <= 0.9 and steps_in(entry) == 6 and not entry["open"]


def test_a_refund_from_a_restored_account_keeps_what_the_run_spent(cli, restored, account):
    _, entry = restored("during", 4)
    assert cli("account", "refund", account, "--entry", 1)[0] == 0
    assert Account(account).entries[0].books == entry.books and Account(account).used > 0.59


def test_a_restored_account_that_was_spent_again_says_so_and_pays_no_more(trainer, cli, restored, paid, account):
    settings, _ = restored("before", 4)
    trainer(**paid | {"share": 0.6}).train()
    with pytest.raises(UserError, match="does NOT hold"):
        trainer(**settings)
    assert Account(account).used > 1.19 and "does NOT hold" in cli("account", "show", account)[1]
    with pytest.raises(UserError, match="used up"):
        trainer(**paid | {"share": 0.01})


def test_verify_holds_the_events_to_the_cap(cli, trainer, paid):
    folder = trainer(**paid).train().model_folder
    forge(folder, str(record_of(folder)["events"][0]["noise_multiplier"]), "0.1")
    assert "cost more than the cap" in refusal(cli("verify", folder))


def test_a_copied_run_cannot_spend_its_reservation_twice(trainer, stop, cli, models, paid, shown, tmp_path):
    settings = paid | {"steps": 6, "resume": True}
    folder = stop(2, signal.SIGTERM, **settings)
    copies = [shutil.copytree(folder, tmp_path / name) for name in ("copy", "late")]
    stop(4, signal.SIGTERM, **settings)
    result = trainer(output=copies[0], **settings).train()
    assert result.steps_lost == 2 and steps_in(shown()["entries"][0]) == 6
    for other in (folder, copies[1]):
        with pytest.raises(UserError, match="finished or was refunded"):
            trainer(output=other, **settings)
    assert len(shown()["entries"]) == 1 and shown()["used"] <= 0.25
    assert cli("export", folder, "--model", models["siglip"], "--output", tmp_path / "early")[0] == 0
    assert verify(tmp_path / "early").recomputed_epsilon == 8


def test_a_run_resumes_with_its_own_account_alone(trainer, stop, cli, paid, account, tmp_path):
    settings = paid | {"share": None, "epsilon": 2, "resume": True}
    folder = stop(1, signal.SIGTERM, **settings)
    cli("account", "open", tmp_path / "other", "--epsilon", 8)
    for other in (None, tmp_path / "other"):
        with pytest.raises(UserError, match="the account that pays"):
            trainer(output=folder, **settings | {"account": other})
    moved = account.rename(tmp_path / "moved")
    assert trainer(output=folder, **settings | {"account": moved}).train().steps_lost == 0


def test_a_refund_ends_a_run_for_good(trainer, stop, cli, paid, account, shown):
    folder = stop(1, signal.SIGTERM, **paid | {"steps": 4})
    assert shown()["used"] == 0.25 and "no entry 2" in refusal(cli("account", "refund", account, "--entry", 2))
    assert cli("account", "refund", account, "--entry", 1)[0] == 0
    assert shown()["used"] == pytest.approx(0.25 / 4, rel=0.02)
    with pytest.raises(UserError, match="refunded"):
        trainer(output=folder, resume=True, **paid | {"steps": 4})


def test_a_refund_never_shows_how_far_a_selective_run_got(stop, cli, paid, account, shown):
    stop(1, signal.SIGTERM, **paid | {"steps": 4, "selective_release": True})
    assert "--resume" in refusal(cli("account", "refund", account, "--entry", 1)) and shown()["used"] == 0.25


def test_a_crash_just_after_the_reservation_is_not_paid_twice(trainer, paid, shown, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dpclip.runs.job.Ledger", lambda *_, **__: 1 / 0)
        trainer(output=tmp_path / "run", **paid | {"share": 1}).train()
    result = trainer(output=tmp_path / "run", resume=True, **paid | {"share": 1}).train()
    assert [entry["units"] for entry in shown()["entries"]] == [result.privacy["units"]]


def test_a_job_that_loses_the_race_can_be_repeated(trainer, paid, shown, tmp_path):
    late = trainer(output=tmp_path / "late", **paid | {"share": 0.8})
    trainer(**paid).train()
    with pytest.raises(UserError, match="does not fit"):
        late.train()
    trainer(output=tmp_path / "late", **paid).train()
    assert len(shown()["entries"]) == 2


def test_eight_jobs_at_once_never_pass_the_cap(command, account, tmp_path):
    def start(number):
        flags = ["--share", 0.3, "--steps", 2, "--output", tmp_path / f"run{number}"]
        return launching.start([*command, *flags], tmp_path / f"log{number}")[0]

    jobs = list(map(start, range(8)))
    while any(job.is_alive() for job in jobs):
        assert Account(account).used <= 0.9 + 1e-9
        time.sleep(0.05)
    assert sorted(launching.finish(jobs)) == [0] * 3 + [2] * 5
    released = [record_of(folder) for folder in tmp_path.glob("run*/model")]
    assert Account(account).used == pytest.approx(sum(map(cost_of, released))) and len(released) == 3
    assert sum(launching.drawn(tmp_path / f"log{number}") for number in range(8)) == 6


def test_twenty_kills_never_hide_a_release_and_resuming_never_pays_twice(command, account, shown, tmp_path):
    arguments = [*command, "--share", 0.6, "--steps", 150, "--output", tmp_path / "run", "--resume"]
    chance, log = random.Random(0), tmp_path / "log"
    for number in range(20):
        before, [job] = launching.drawn(log), launching.start(arguments, log, step_seconds=0.01)
        if number % 5:
            launching.wait_until(lambda before=before: launching.drawn(log) > before)
        else:  # while it opens its folder and reserves
            launching.wait_until((tmp_path / "run/private/lock").exists)
        time.sleep(chance.uniform(0, 0.06))
        job.kill()
        assert launching.finish([job]) == [-signal.SIGKILL]
        entries = Account(account).entries
        assert len(entries) <= 1
        assert sum(event.steps for entry in entries for event in entry.books.get("run", ())) >= launching.drawn(log)
    assert launching.finish(launching.start(arguments, log)) == [0]
    [entry] = shown()["entries"]
    assert steps_in(entry) == 150 and shown()["used"] == pytest.approx(cost_of(record_of(tmp_path / "run/model")))
    assert shown()["used"] <= 0.6


def test_two_processes_pay_once(command, parquet, shown, tmp_path):
    flags = ["--share", 0.5, "--steps", 2, "--output", tmp_path / "run", "--blend", "auto", "--private-scores"]
    flags += ["--eval-data", parquet / "validation.parquet"]
    assert launching.finish(launching.start([*command, *flags], tmp_path / "log", processes=2)) == [0, 0]
    privacy = record_of(tmp_path / "run/model")
    assert 0.49 < shown()["used"] == pytest.approx(cost_of(privacy)) and shown()["used"] <= 0.5
    assert privacy["scores"]["noisy"] and "held_out_events" not in privacy
