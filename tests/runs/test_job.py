"""The life cycle, where jobs meet in one folder or one account."""

import logging
import shutil
import signal

import pytest
import tiny

from dpclip import PrototypeConfig, UserError, build_prototypes
from dpclip.privacy.account import Account
from dpclip.privacy.prototypes import MeanPlan
from dpclip.prototypes import build


@pytest.fixture
def account(done, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    return tmp_path / "account"


def paid_by(account):
    return {"account": account, "share": 0.25, "noise_multiplier": None, "steps": 4}


def prototypes(models, rows, **settings):
    return build_prototypes(models["clip"], PrototypeConfig(labels=list(tiny.COLOURS), **settings), rows)


def test_a_job_that_loses_its_folder_leaves_the_winners_reservation_open(models, rows, stop, account, monkeypatch):
    read = build.read_sources

    def read_while_another_starts(*arguments):
        stop(1, signal.SIGTERM, **paid_by(account))
        return read(*arguments)

    monkeypatch.setattr(build, "read_sources", read_while_another_starts)
    with pytest.raises(UserError, match="already holds a run"):
        prototypes(models, rows, output=account.with_name("run"), account=account, share=0.25)
    assert [entry.is_open for entry in Account(account).entries] == [True]


def test_the_account_is_charged_before_the_release_is_drawn(models, rows, account, tmp_path, monkeypatch):
    """Closing a job charges what its ledger shows, so the balance afterwards cannot tell."""
    charged, draw = [], MeanPlan.draw

    def look_then_draw(*arguments):
        charged.extend(Account(account).entries[0].books.get("run", ()))
        return draw(*arguments)

    monkeypatch.setattr(MeanPlan, "draw", look_then_draw)
    result = prototypes(models, rows, output=tmp_path / "run", account=account, share=0.25, variant="mean")
    assert [event.to_json() for event in charged] == result.privacy["events"] != []


def test_a_paid_release_survives_an_account_that_goes_away(models, rows, account, tmp_path, monkeypatch):
    release = build.release

    def release_then_unmount(*arguments, **options):
        released = release(*arguments, **options)
        shutil.move(account, tmp_path / "away")
        return released

    monkeypatch.setattr(build, "release", release_then_unmount)
    with pytest.raises(UserError, match="Cannot read an account"):
        prototypes(models, rows, output=tmp_path / "run", account=account, share=0.25)
    assert (tmp_path / "run/model/privacy.json").exists()


def test_a_job_says_its_guarantee_before_it_spends(models, rows, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("dpclip.runs.job.Job.reserve", lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO, "dpclip"), pytest.raises(ZeroDivisionError):
        prototypes(models, rows, output=tmp_path / "run", epsilon=2)
    assert "about ε = 2" in caplog.text


def test_a_plan_need_not_name_its_accounts_unit(cli, done, tmp_path):
    done("account", "open", tmp_path / "people", "--epsilon", 8, "--unit-column", "patient")
    plan = ["plan", "--units", 7000, "--account", tmp_path / "people", "--share", 0.75]
    assert done(*plan)["fits"]
    assert "another definition of a unit" in cli(*plan, "--unit-column", "ward")[2]
