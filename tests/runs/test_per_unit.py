"""Jobs that a per-unit account pays for, as a user runs them."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import dp_accounting
import launching
import pytest
import tiny
from releases import card_of, forge, record_of, refusal

from dpclip import DPConfig, DPTrainer, PrototypeConfig, UserError, build_prototypes
from dpclip.comparison import CompareConfig, compare
from dpclip.data.keys import is_held_out
from dpclip.evaluation.private import ScoredUnits
from dpclip.privacy.account import Account
from dpclip.privacy.count import Count
from dpclip.privacy.events import shortfall
from dpclip.privacy.ledger import Ledger
from dpclip.release.verify import verify
from dpclip.runs.job import Job, ModelJob
from dpclip.training.engine import Engine

ROOM = {2: 2.45607, 4: 4.91214}  # of a cap of 8 at 1e-5
STEPS = {"method": "gcl", "tune": "head", "steps": 2, "batch_size": 4, "precision": "fp32"}
OLD, NEW = [f"c{n}" for n in range(10)], [f"c{n}" for n in range(10, 40)]
PICTURES = tiny.dataset(100)


def rows_of(keys):
    """A customer has the picture of their number."""
    numbers = [int("".join(filter(str.isdecimal, key))) for key in keys]
    return PICTURES.select(numbers).flatten_indices(keep_in_memory=True).add_column("customer", list(keys))


def used(path, keys):
    account = Account(path)
    return account.used_by_unit()[account.roster.rows(account.roster.hashed(keys))].tolist()


@pytest.fixture
def account(done, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8, "--per-unit", "--unit-column", "customer")
    return tmp_path / "account"


@pytest.fixture
def read(monkeypatch):
    """The keys of the units that each run trained on, and the numbers that were counted."""
    log, train, drawn = [], Engine.train, Count.drawn
    monkeypatch.setattr(Count, "drawn", lambda count, seed: log.append(count.units) or drawn(count, seed))

    def spied(engine, *arguments, **options):
        log.append(sorted(set(engine.units.records.unit_keys)))
        train(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "train", spied)
    return log


@pytest.fixture
def scored(monkeypatch):
    """The keys of the units in each release of scores."""
    log, draw = [], ScoredUnits.draw

    def spied(units, *arguments):
        log.append(sorted(set(units.scored_rows().unit_keys)))
        return draw(units, *arguments)

    monkeypatch.setattr(ScoredUnits, "draw", spied)
    return log


@pytest.fixture
def train(models, account, tmp_path):
    def run(name, keys, base=models["clip"], held_out=None, **settings):
        settings = {"account": account, "share": 0.6, "unit_column": "customer"} | STEPS | settings
        config = DPConfig(output=tmp_path / name, **settings)
        return DPTrainer(base, config, rows_of(keys), held_out and rows_of(held_out)).train()

    return run


@pytest.fixture
def table(tmp_path):
    def write(keys):
        rows_of(keys).to_parquet(path := tmp_path / f"{keys[0]}-{len(keys)}.parquet")
        return path

    return write


def renyi_costs(run):
    """By Google's accountant, from the published events."""
    accountant = dp_accounting.rdp.RdpAccountant(list(ROOM))
    for event in run["events"]:
        gaussian = dp_accounting.GaussianDpEvent(event["noise_multiplier"])
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(event.get("sampling_rate", 1), gaussian), event.get("steps", 1)
        )
    count = run["count"]["epsilon"]
    return {order: cost + min(count, order * count**2 / 2) for order, cost in zip(ROOM, accountant.rdp, strict=True)}


def test_twelve_monthly_releases_keep_everyone_under_the_cap(train, done, read, models, account, tmp_path):
    draw, present, months = random.Random(0), [], []
    for month in range(12):
        present = [key for key in present if draw.random() < 0.85] + [f"c{6 * month + n}" for n in range(6)]
        months.append((present, draw.choice([0.2, 0.25, 0.4])))
    people, other = [f"c{n}" for n in range(72)], tmp_path / "with one more"
    done("account", "open", other, "--epsilon", 8, "--per-unit", "--unit-column", "customer")

    base, spent, paid = models["clip"], {order: Counter() for order in ROOM}, Counter()
    for month, (keys, share) in enumerate(months):
        base = train(f"month{month}", keys, base, share=share).model_folder
        counted, trained = read[-2:]
        assert trained == sorted(key for key in keys if paid[key] + share < 1.0001) and counted == len(trained)
        paid.update(dict.fromkeys(trained, share))
        for order, cost in renyi_costs(record_of(base).get("runs", [record_of(base)])[-1]).items():
            spent[order].update(dict.fromkeys(trained, cost))
        train(f"other{month}", ["c99", *keys], account=other, share=share, steps=1)
        assert used(other, people) == used(account, people) == pytest.approx([paid[key] for key in people])
    assert all(max(spent[order].values()) <= room for order, room in ROOM.items())
    assert max(max(spent[order].values()) / room for order, room in ROOM.items()) > 0.9
    assert sum(share for _, share in months) > 3 and len(trained) < len(keys)

    assert (verify(base).recomputed_epsilon, len(record_of(base)["runs"])) == (8, 12)
    card = " ".join(card_of(base).split())
    assert card.count("covers every release of the account together") == 1 and "twice the room: epsilon 12.913" in card
    by_left = Counter(round(1 - paid[key], 4) for key in paid)
    assert {row["left"]: row["units"] for row in done("account", "show", account)["balances"]} == by_left


def test_a_kill_before_any_write_loses_no_charge(train, done, models, account, table, tmp_path, monkeypatch):
    """Every file is put in place by a rename. So a copy of the disk before each one is what a kill can leave."""
    train("first", OLD)
    run, keys, replace, copies = tmp_path / "run", OLD + NEW, Path.replace, []
    held_out = [key for key in NEW if is_held_out(key, 0.3)]
    expected = [0.09 if key in held_out else 0.6 for key in keys]
    command = ["train", "--model", models["clip"], "--data", table(keys), "--unit-column", "customer", "--output", run]
    command += ["--account", account, "--share", 0.6, "--eval-fraction", 0.3, "--private-scores", "--resume"]
    command += ["--method", "gcl", "--tune", "head", "--steps", 1, "--batch-size", 4, "--precision", "fp32"]

    def copying(path, target):
        copies.append(tmp_path / f"killed{len(copies)}")
        for folder in (account, run):
            shutil.copytree(folder, copies[-1] / folder.name)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        done(*command)
    assert len(copies) > 15
    for copy in copies:
        for folder in (account, run):
            shutil.rmtree(folder)
            (copy / folder.name).rename(folder)
        entries = Account(account).entries[1:]
        assert used(account, keys) == pytest.approx(expected if entries else [0.6] * 10 + [0] * 30)
        for book, name in (("run", "ledger.json"), ("held-out", "held-out-ledger.json")):
            if (file := run / "private" / name).exists():
                assert not shortfall(entries[0].books.get(book, ()), Ledger(file, resume=True).events)
        assert done(*command)["epsilon"] == 8
        assert used(account, keys) == pytest.approx(expected)
        assert [entry.is_open for entry in Account(account).entries] == [False, False]


def test_held_out_units_pay_for_the_scores_alone(train, scored, done, account, table, models, tmp_path):
    train("first", OLD, share=0.95)
    command = ["train", "--model", models["clip"], "--unit-column", "customer", "--account", account, "--share", 0.5]
    done(*command, "--data", table(OLD + NEW), "--eval-fraction", 0.5, "--private-scores", "--output", tmp_path / "run")
    held_out = [key for key in NEW if is_held_out(key, 0.5)]
    assert used(account, OLD) == [0.95] * 10 and any(is_held_out(key, 0.5) for key in OLD)
    assert used(account, NEW) == pytest.approx([0.075 if key in held_out else 0.5 for key in NEW])
    assert scored == [sorted(held_out)]
    assert [(job["as"], job["share"]) for job in done("account", "forget", account, held_out.pop())["releases"]] == [
        ("held out", 0.075)
    ]
    new = [key for key in NEW if key in held_out or not is_held_out(key, 0.5)]
    stated = verify(tmp_path / "run/model").record
    assert sum(2 / event["noise_multiplier"] ** 2 for event in stated["held_out_events"]) == pytest.approx(
        0.075 * ROOM[4], 0.003
    )

    scores = done("eval", "retrieval", "--run", tmp_path / "run", "--share", 0.1, "--account", account)
    assert scores["privacy"]["with_models"]["epsilon"] == 8 and used(account, OLD) == [0.95] * 10
    assert used(account, new) == pytest.approx([0.175 if key in held_out else 0.5 for key in new])
    done("eval", "retrieval", "--model", tmp_path / "run/model", "--data", table(NEW), *command[3:7], "--share", 0.5)
    assert used(account, new) == pytest.approx([0.675 if key in held_out else 1 for key in new])
    assert scored[1:] == [sorted(held_out), sorted(new)]


def test_exact_scores_cost_nothing_and_a_blend_is_paid_by_the_training_units(train, account):
    assert train("run", NEW, held_out=OLD, blend="auto").assessment["units"] == 10
    assert used(account, OLD + NEW) == [0] * 10 + [0.6] * 30


def test_prototypes_and_sweeps_leave_out_and_charge_too(train, read, models, account, table, tmp_path):
    train("first", OLD, share=0.95)
    paid = {"account": account, "unit_column": "customer", "share": 0.4, "model": models["clip"]}
    config = PrototypeConfig(output=tmp_path / "classifier", labels=[*tiny.COLOURS], variant="mean", **paid)
    build_prototypes(args=config, train_dataset=rows_of(OLD + NEW))
    assert read[-1] == 30 and used(account, OLD + NEW) == [0.95] * 10 + [0.4] * 30

    paid |= {"data": table(OLD + NEW), "eval_fraction": 0.3, "methods": ("gcl", "moments"), "steps": 1, "batch_size": 4}
    first = compare(config := CompareConfig(output=tmp_path / "sweep", **paid))
    assert read[-1] == sorted(key for key in NEW if not is_held_out(key, 0.3)) and compare(config).runs == first.runs
    assert used(account, OLD + NEW) == pytest.approx([0.95] * 10 + [0.46 if is_held_out(k, 0.3) else 0.8 for k in NEW])


@pytest.mark.parametrize("budget", [{"epsilon": 2}, {"epsilon": 2, "declared_units": 30}])
def test_the_cost_of_an_epsilon_is_fixed_before_the_data_is_read(train, account, budget):
    train("run", NEW, share=None, **budget)
    assert used(account, NEW) == [Account(account).cap.share_for_epsilon(2)] * 30


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        (OLD, {}, "No unit is left for this job: all 10"),
        (NEW, {"held_out": OLD, "private_scores": True, "share": 0.9}, "No held-out unit is left"),
        (["C01", *NEW], {}, "'C01'. One person would get a cap for each.* --accept key-spelling"),
        (NEW, {"share": None, "epsilon": 8}, "does not fit in the account"),
        (NEW, {"share": None, "noise_multiplier": 2, "declared_units": 30}, "Give --share"),
        (NEW, {"share": None, "max_advantage": 0.95}, "Give --share"),
    ],
)
def test_refusals_spend_nothing(train, account, tmp_path, keys, settings, message):
    train("first", OLD, share=0.9)
    with pytest.raises(UserError, match=message):
        train("run", keys, **settings)
    assert len(Account(account).entries) == 1 and not (tmp_path / "run").exists()


def test_a_per_unit_account_needs_a_key_that_lasts(cli, tmp_path):
    assert "--unit-column" in refusal(cli("account", "open", tmp_path / "new", "--epsilon", 8, "--per-unit"))
    assert not (tmp_path / "new").exists()


@pytest.fixture
def crash(train, monkeypatch):
    def run(*arguments, **settings):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Engine, "_update", lambda *_: 1 / 0)
            train(*arguments, **settings)

    return run


def test_a_resumed_run_keeps_its_units(train, crash, done, read, account):
    crash("first", OLD)
    crash("run", OLD + NEW)
    done("account", "refund", account, "--entry", 1)
    [after_refund] = set(used(account, OLD))
    assert 0.01 < after_refund < 0.4 and used(account, NEW) == [0.6] * 30
    assert done("account", "forget", account, NEW[0])["releases"][0]["open"]
    train("run", [*OLD, *NEW, "c50"], resume=True)
    assert read[-1] == sorted(NEW) and used(account, [OLD[0], NEW[0], "c50"]) == [after_refund, 0.6, 0]
    with pytest.raises(UserError, match="refunded"):
        train("first", OLD, resume=True)


@pytest.mark.parametrize("is_finished", [False, True])
def test_an_older_copy_of_the_account_is_charged_for_the_same_units(train, crash, read, account, tmp_path, is_finished):
    train("first", OLD)
    backup = shutil.copytree(account, tmp_path / "backup")
    (train if is_finished else crash)("run", OLD + NEW)
    for has_members in (False, True):
        shutil.rmtree(account)
        shutil.copytree(backup, account)
        members = tmp_path / "run/private/members.npz"
        members.with_suffix(".away").rename(members) if has_members else members.rename(members.with_suffix(".away"))
        if not has_members:
            with pytest.raises(UserError, match="restore the latest"):
                train("run", OLD + NEW, resume=True)
    train("run", OLD + NEW, resume=True)
    assert used(account, OLD + NEW) == pytest.approx([0.6] * 40, abs=0.01) and read[-1] == sorted(NEW)


def test_a_forgotten_unit_is_in_no_later_job(train, cli, done, read, account, tmp_path):
    train("first", OLD, share=0.1)
    train("second", NEW, share=0.1)
    assert [job["run"] for job in done("account", "forget", account, " c3")["releases"]] == [str(tmp_path / "first")]
    assert (
        done("account", "forget", account, "c41")["releases"]
        == done("account", "forget", account, "c41")["releases"]
        == []
    )
    assert "Nobody was forgotten" in refusal(cli("account", "forget", account, "C04"))
    assert "empty" in refusal(cli("account", "forget", account, " "))
    result = train("third", OLD, held_out=["c40", "c41", "c42"], share=0.1)
    assert read[-2:] == [9, sorted(set(OLD) - {"c3"})] and result.assessment["units"] == 2
    assert used(account, ["c3", "c4"]) == [0.1, 0.2]
    shown = done("account", "show", account)
    assert (shown["forgotten"], shown["balances"]) == (2, [{"left": 0.9, "units": 30}, {"left": 0.8, "units": 9}])
    assert "90% or more" in cli("account", "show", account)[1]

    done("account", "forget", account, "C50")
    done("account", "forget", account, "c50")
    train("respelt", ["c03", "c-50", *NEW], share=0.1, accept="key-spelling")
    assert read[-1] == sorted(NEW)
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(UserError, match="private in the account"):
        train("public", NEW, held_out=["c3", "c60"], share=0.1, eval_public=True)

    done("account", "open", tmp_path / "plain", "--epsilon", 8, "--unit-column", "customer")
    assert "--per-unit" in refusal(cli("account", "forget", tmp_path / "plain", "c3"))


def test_a_release_cannot_pass_for_per_unit_with_more_than_the_cap(train):
    folder = train("run", NEW, share=1).model_folder
    forge(folder, '"steps": 2', '"steps": 3', ["config.json", "privacy.json"])
    with pytest.raises(UserError, match="cost more than the cap"):
        verify(folder)


def test_two_processes_leave_out_the_same_units(train, models, account, table, tmp_path):
    train("first", OLD)
    command = ["train", "--model", models["clip"], "--data", table(OLD + NEW), "--unit-column", "customer"]
    command += ["--account", account, "--share", 0.6, "--output", tmp_path / "run"]
    command += ["--accept", "no-gain", "--precision", "fp32"]
    assert launching.finish(launching.start(command, tmp_path / "log", processes=2)) == [0, 0]
    assert used(account, OLD + NEW) == [0.6] * 40
    assert json.loads((tmp_path / "run/private/steps.jsonl").read_bytes())["pairs"] == 30


def test_a_class_label_is_known_by_its_names(models, read, account, tmp_path):
    """`class_encode_column` numbers the names in order, so a newcomer shifts everyone after them."""

    def train(name, keys, **settings):
        config = DPConfig(output=tmp_path / name, account=account, share=1, unit_column="customer", **STEPS | settings)
        DPTrainer(models["clip"], config, rows_of(keys).class_encode_column("customer")).train()

    train("first", OLD[5:])
    train("second", OLD)
    assert read[-1] == OLD[:5]
    with pytest.raises(UserError, match="do not last"):
        train("third", NEW, image_key="path")


def test_a_pattern_gives_keys_that_last(models, done, read, tmp_path):
    flags = ["--unit-pattern", r"(c\d+)"]
    done("account", "open", account := tmp_path / "by pattern", "--epsilon", 8, "--per-unit", *flags)
    for month, keys in enumerate((OLD, OLD + NEW)):
        (folder := tmp_path / f"month-{'ab'[month]}").mkdir()
        for number, key in enumerate(keys):
            tiny.picture(100 * month + number).save(folder / f"{key}.png")
            (folder / f"{key}.txt").write_text(f"thing {number}")
        paid = ["--account", account, "--share", 0.6, "--output", tmp_path / f"run{month}"]
        done("train", "--model", models["clip"], "--data", folder, *flags, *paid)
    assert read[-1] == sorted(NEW)


def test_another_job_does_not_stand_in_for_an_ancestor_that_an_older_copy_lacks(train, account, tmp_path):
    same = {"declared_units": 10}
    train("trial", NEW[:10], **same)
    backup = shutil.copytree(account, tmp_path / "backup")
    last = train("second", NEW[10:], train("first", OLD, **same).model_folder, **same).model_folder
    shutil.rmtree(account)
    backup.rename(account)
    with pytest.raises(UserError, match="older copy"):
        train("third", OLD, last, **same)


def test_a_job_that_cannot_be_resumed_gives_back_what_a_failure_leaves(
    cli, models, account, table, tmp_path, monkeypatch
):
    paid = ["--model", models["clip"], "--data", table(NEW), "--unit-column", "customer", "--account", account]
    (labels := tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))
    monkeypatch.setattr("dpclip.evaluation.private_run.release_count", lambda *_: 1 / 0)
    monkeypatch.setattr("dpclip.prototypes.build.release", lambda *_, **__: 1 / 0)
    for command in (["eval", "retrieval"], ["prototypes", "--labels", labels, "--output", tmp_path / "run"]):
        with pytest.raises(ZeroDivisionError):
            cli(*command, *paid, "--share", 0.6)
    assert len(Account(account).entries) == 2 and max(used(account, NEW)) < 0.01


def test_a_resumed_run_scores_no_unit_that_another_did_not_reserve(crash, train, monkeypatch):
    """As when two commands for one folder read their data at once, and the first reserves and is killed."""
    crash("run", NEW, held_out=OLD[:5], private_scores=True, share=0.4)
    monkeypatch.setattr(ModelJob, "_reserved", lambda job: None)
    with pytest.raises(UserError, match="with other units"):
        train("run", NEW, held_out=OLD, private_scores=True, resume=True, share=0.4)


def test_a_sweep_outlives_a_lost_race_and_a_crash_but_not_an_older_account(train, models, account, table, tmp_path):
    paid = {"account": account, "unit_column": "customer", "share": 0.6, "model": models["clip"], "eval_fraction": 0.3}
    paid |= {"data": table(OLD + NEW), "methods": ("gcl", "batch"), "steps": 1, "batch_size": 4}
    config, reserve, update = CompareConfig(output=tmp_path / "sweep", **paid), Job.reserve, Engine._update

    def beaten(job, *arguments):
        if job.kind == "compare":
            train("first", OLD)
        return reserve(job, *arguments)

    def crashing(engine, *arguments):
        shutil.copytree(account, tmp_path / f"before {engine.config.method}")
        return update(engine, *arguments) if engine.config.method == "gcl" else 1 / 0

    for owner, name, stand_in, error in (
        (Job, "reserve", beaten, UserError),
        (Engine, "_update", crashing, ZeroDivisionError),
    ):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, name, stand_in)
            compare(config)
    account.rename(tmp_path / "latest")
    (tmp_path / "before gcl").rename(account)
    with pytest.raises(UserError, match="older copy"):
        compare(config)
    shutil.rmtree(account)
    (tmp_path / "latest").rename(account)
    assert [run["score"] is None for run in compare(config).runs] == [False, True]
    assert used(account, OLD + NEW) == pytest.approx([0.6] * 10 + [0.09 if is_held_out(k, 0.3) else 0.6 for k in NEW])


def test_scores_reserve_the_share_that_their_units_were_chosen_by(done, models, account, table):
    paid = ["--unit-column", "customer", "--account", account, "--epsilon", 2]
    done("eval", "retrieval", "--model", models["clip"], "--data", table(NEW), *paid)
    assert used(account, NEW) == [Account(account).cap.share_for_epsilon(2)] * 30
