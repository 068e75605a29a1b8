"""`dpclip account adopt`."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import tiny
from releases import card_of, record_of, refusal, train_on

from dpclip import PrototypeConfig, UserError, build_prototypes
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.events import event_from_json
from dpclip.release.verify import verify
from dpclip.training.engine import Engine

CAP = Cap(8.0, 1e-5)
SMALL = {"noise_multiplier": 3.0, "tune": "head"}


@pytest.fixture
def account(done, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    return tmp_path / "account"


@pytest.fixture
def make(models, rows, tmp_path):
    def run(name, base=None, data=rows, **settings):
        train_on(base / "model" if base else models["clip"], data, tmp_path / name, **SMALL | settings).train()
        return tmp_path / name

    return run


def share_of(*records):
    events = [event_from_json(event) for run in records for event in run["events"] + run.get("held_out_events", [])]
    counts = [CAP.room.costs([], run.get("count", {}).get("epsilon", 0)) for run in records]
    return pytest.approx(CAP.share_used([CAP.room.costs(events), *counts]))


def own(run):
    stated = record_of(run / "model")
    return stated.get("runs", [stated])[-1]


def test_the_count_the_events_and_all_scores_are_charged_once(models, parquet, rows, cli, done, account, tmp_path):
    run, classifier = tmp_path / "run", tmp_path / "classifier"
    done("train", "--model", models["clip"], "--data", parquet, "--epsilon", 1, "--private-scores", "--output", run)
    scores = done("eval", "retrieval", "--run", run, "--epsilon", 0.5)["privacy"]
    config = PrototypeConfig(output=classifier, labels=[*tiny.COLOURS], variant="mean", epsilon=1)
    build_prototypes(models["clip"], config, rows)
    copy, card = shutil.copytree(run, tmp_path / "copy"), card_of(run / "model")
    status, out, _ = cli("account", "adopt", account, run, run / "model", classifier, copy)
    assert status == 0 and "no other run on this data was discarded" in out
    shown = done("account", "adopt", account, classifier, run)
    assert (shown["adopted"], len(shown["entries"])) == ([], 2) and card_of(run / "model") == card
    assert shown["used"] == share_of(own(run), scores, own(classifier))

    for how in (["--run", run], ["--model", run / "model", "--data", parquet]):  # the account now pays for its scores
        before = Account(account).used
        privacy = done("eval", "retrieval", *how, "--epsilon", 0.5)["privacy"]
        assert Account(account).used > before and privacy["with_models"]["epsilon"] == 8
    done("export", run, "--output", tmp_path / "again")
    assert verify(tmp_path / "again").record["epsilon"] == 8 and "account adopted a run" in card_of(tmp_path / "again")


def as_an_earlier_release(run):
    """It noted no ids of ancestors."""
    stored = json.loads((file := run / "private/fingerprints.json").read_bytes())
    file.write_text(json.dumps({name: value for name, value in stored.items() if name != "lineage"}))
    return run


@pytest.mark.parametrize(
    ("parent", "age"), [("in place", Path), *product(["moved", "gone"], [Path, as_an_earlier_release])]
)
def test_an_ancestor_is_charged_once_and_then_counts_within_the_cap(make, done, account, tmp_path, parent, age):
    first = make("first")
    children, stated = [age(make(name, first)) for name in ("left", "right")], own(first)
    if parent == "gone":
        shutil.rmtree(first)
    given = [] if parent == "gone" else [first.rename(tmp_path / "old") if parent == "moved" else first]
    for run in [*children, *given]:
        shown = done("account", "adopt", account, run)
    assert len(shown["entries"]) == 3 and shown["used"] == share_of(stated, *map(own, children))
    later = make("later", children[0], account=account, share=0.1, noise_multiplier=None)
    assert verify(later / "model").record["epsilon"] == 8


@pytest.mark.parametrize("kind", ["run", "earlier run", "classifier"])
def test_a_run_that_took_its_parents_place_is_another(make, rows, done, account, tmp_path, kind):
    first, child = make("first"), tmp_path / "child"
    if kind == "classifier":
        build_prototypes(first / "model", PrototypeConfig(output=child, labels=[*tiny.COLOURS], epsilon=1), rows)
    else:
        (Path if kind == "run" else as_an_earlier_release)(make("child", first))
    shutil.rmtree(first)
    twin = make("first")
    assert len(done("review", child)["related"]["runs"]) == 3 or kind == "earlier run"
    assert len(done("account", "adopt", account, child, twin)["entries"]) == 3


def test_an_ancestor_is_found_through_a_blend_or_a_lost_run(make, models, parquet, done, account, tmp_path):
    first = make("first")
    done("export", first, "--model", models["clip"], "--blend", 0.5, "--output", tmp_path / "half/model")
    shown = done("account", "adopt", account, make("twin"), make("blended", tmp_path / "half"))
    assert sorted(Path(entry["run"]).name for entry in shown["entries"]) == ["blended", "first", "twin"]
    last = make("last", middle := make("middle", first))
    scores = done(
        "eval", "retrieval", "--model", middle / "model", "--data", parquet, "--epsilon", 1, "--account", account
    )
    (tmp_path / "far").mkdir()
    middle = middle.rename(tmp_path / "far/middle")
    assert len(done("account", "adopt", account, last)["entries"]) == 6
    shown = done("account", "adopt", account, middle)
    assert shown["used"] == share_of(
        *map(own, [first, tmp_path / "twin", tmp_path / "blended", middle, last]), scores["privacy"]
    )


def test_the_unpaid_ancestor_of_a_paid_run_is_charged(make, done, account):
    paid = make("paid", make("first"), account=account, share=0.1, noise_multiplier=None)
    shown = done("account", "adopt", account, make("last", paid))
    assert sorted(Path(entry["run"]).name for entry in shown["entries"]) == ["first", "last", "paid"]
    assert (
        verify(make("later", paid, account=account, share=0.1, noise_multiplier=None) / "model").record["epsilon"] == 8
    )


def test_disjoint_ancestors_are_charged_only_through_a_run_that_may_have_seen_them(make, done, account):
    second = make("second", make("first"), tiny.dataset(32, start=100), disjoint_units=True)
    assert len(done("account", "adopt", account, second)["entries"]) == 1
    assert (
        verify(make("paid", second, account=account, share=0.1, noise_multiplier=None) / "model").record["epsilon"] > 8
    )
    assert len(done("account", "adopt", account, make("third", second))["entries"]) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise_multiplier": 0.3}, "do not fit"),
        ({"insecure_seed": 1}, "no privacy guarantee"),
        ({"method": "nonprivate"}, "no privacy guarantee"),
        ({"unit_column": "colour", "batch_size": 2}, "another definition of a unit"),
        ({"image_key": "path"}, "another definition of a unit"),
        ({"declared_units": 200_000}, "not below 1/N"),
    ],
)
def test_one_run_that_cannot_be_adopted_refuses_all(make, cli, account, settings, message):
    good = make("good")
    assert message in refusal(cli("account", "adopt", account, good, make("bad", **settings)))
    assert Account(account).entries == [] and not (good / "private/adopted.json").exists()


def test_what_is_no_run_or_another_accounts_is_refused(make, cli, done, account, tmp_path):
    assert "no run at" in refusal(cli("account", "adopt", account, tmp_path / "nothing"))
    done("account", "open", other := tmp_path / "other", "--epsilon", 8)
    done("account", "adopt", other, adopted := make("adopted"))
    for run in (adopted, make("paid", account=other)):
        assert "another account" in refusal(cli("account", "adopt", account, run))


@pytest.mark.parametrize("names_account", [False, True])
def test_a_later_resume_goes_through_the_account(stop, trainer, cli, done, account, tmp_path, names_account):
    settings = SMALL | {"steps": 4, "private_scores": True, "held_out": tiny.dataset(12, start=100)}
    run = stop(2, **settings)
    [entry] = done("account", "adopt", account, run)["entries"]
    assert entry["open"] and entry["spent"] < entry["reserved"] / 2
    copy = shutil.copytree(run, tmp_path / "copy")
    result = trainer(output=run, resume=True, account=account if names_account else None, **settings).train()
    assert verify(result.model_folder).record["epsilon"] == 8
    assert Account(account).used == share_of(own(run)) and not Account(account).entries[0].is_open
    with pytest.raises(UserError, match="has finished"):
        trainer(output=copy, resume=True, **settings).train()


def test_a_stopped_run_whose_plan_does_not_fit_is_charged_what_it_spent(stop, trainer, cli, done, account):
    run = stop(2, steps=100)
    assert "cannot resume" in cli("account", "adopt", account, run)[2]
    [entry] = done("account", "show", account)["entries"]
    assert not entry["open"] and entry["events"][0]["steps"] == 2
    with pytest.raises(UserError, match="spend no more"):
        trainer(output=run, resume=True, steps=100).train()


def test_copies_that_each_went_on_are_refused(stop, trainer, cli, account, tmp_path):
    copy = shutil.copytree(run := stop(2, steps=4, **SMALL), tmp_path / "copy")
    for folder in (run, copy):
        trainer(output=folder, resume=True, steps=4, **SMALL).train()
    assert "copies of one run" in refusal(cli("account", "adopt", account, run, copy))
    assert cli("account", "adopt", account, run)[0] == 0
    moved = run.rename(tmp_path / "archive")
    assert "copies of one run" in refusal(cli("account", "adopt", account, copy))
    trainer(output=run, steps=4, **SMALL).train()
    assert cli("account", "adopt", account, moved, run)[0] == 0


def test_older_copies_and_moves_lose_no_charge(stop, trainer, cli, done, account, tmp_path):
    run, empty = stop(2, steps=8, **SMALL), shutil.copytree(account, tmp_path / "empty")
    before = shutil.copytree(run, tmp_path / "before")
    done("account", "adopt", account, run)
    moved = account.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="has moved"):
        trainer(output=run, resume=True, steps=8, account=moved, **SMALL)
    empty.rename(account)
    assert "older copy" in refusal(
        cli("export", run, "--model", trainer().model.name_or_path, "--output", tmp_path / "x")
    )
    shutil.rmtree(account)
    shutil.rmtree(run)
    trainer(output=before.rename(run), resume=True, steps=8, **SMALL).train()
    assert done("account", "refund", moved, "--entry", 1)["entries"][0]["events"][0]["steps"] == 8


def test_a_run_whose_ancestors_no_file_shows_is_refused(make, cli, account, tmp_path, monkeypatch):
    first = make("first")
    monkeypatch.setattr(Engine, "_update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make("child", first)
    assert "Finish it with --resume" in refusal(cli("account", "adopt", account, tmp_path / "child"))


def test_a_per_unit_account_charges_everyone_and_only_before_its_first_job(make, rows, cli, done, tmp_path):
    done("account", "open", account := tmp_path / "each", "--epsilon", 8, "--per-unit", "--unit-column", "key")
    old, new = (rows.add_column("key", [f"{name}{n}" for n in range(32)]) for name in ("old", "new"))
    first, second = (make(name, data=old, unit_column="key") for name in ("first", "second"))
    used = done("account", "adopt", account, first)["used"]
    paid = {"data": new, "unit_column": "key", "account": account, "noise_multiplier": None}
    with pytest.raises(UserError, match="does not fit"):
        make("whole", share=1, **paid)
    assert verify(make("half", first, share=0.5, **paid) / "model").record["epsilon"] == 8
    assert Account(account).used_by_unit().tolist() == [used + 0.5] * 32 + [used]
    assert "adopt no more" in refusal(cli("account", "adopt", account, second))
    assert done("account", "adopt", account, first)["adopted"] == []
    assert [job["run"] for job in done("account", "forget", account, "old3")["releases"]] == [str(first)]


def test_an_export_beside_its_run_answers_to_that_run_and_its_account(
    make, models, parquet, cli, done, account, tmp_path
):
    run, served = make("run"), tmp_path / "served"
    export = ["export", run, "--model", models["clip"], "--output"]
    assert "beside its run" not in cli(*export, served)[2]
    assert "not in or beside its run" in cli(*export, tmp_path / "far/away")[2]
    flags = ["--model", served, "--data", parquet, "--epsilon", 0.5]
    assert "--disjoint-units" in refusal(cli("train", *flags, "--disjoint-units", "--output", tmp_path / "next"))
    done("account", "adopt", account, run)
    used = done("account", "show", account)["used"]
    done("eval", "retrieval", *flags)
    assert done("account", "show", account)["used"] > used
    for release in (served, run / "model"):  # whose cards have the ε from before
        assert "has adopted" in refusal(cli("export", release, "--format", "onnx", "--output", tmp_path / "onnx"))
