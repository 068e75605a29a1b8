"""What the second release stored. It wrote every file in `format_2/`: never write them again.

Each run there but `finished` crashed in the fourth of its six steps. `account` paid for `paid` and `finished`, and has
moved since. The key of `scans.csv` is the image's path, though two images are equal and it has a `patient_id`.
"""

import shutil
from pathlib import Path

import pytest
from releases import files_in, record_of

from dpclip.privacy.account import Account
from dpclip.privacy.ledger import Ledger
from dpclip.release.verify import verify

SAMPLES = Path(__file__).parents[1] / "format_2"
CAPS = {"paths": 4, "scored": 4, "classes": 4, "paid": 8}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    shutil.copytree(SAMPLES.with_name("format_1") / "base", "base")


def resume(run):
    return "train", "--config", f"{run}/private/config.yaml", "--resume"


def steps_of(run):
    return Ledger(Path(run, "private/ledger.json"), resume=True).events[-1]


@pytest.mark.parametrize("run", CAPS)
def test_an_interrupted_run_exports_with_all_that_it_spent(done, run):
    done("export", run, "--output", "early")
    stated = verify("early").record
    assert (stated["checkpoint_step"], stated["events"][-1]) == (3, steps_of(run).to_json())
    assert stated["events"][-1]["steps"] == 4 and stated["epsilon"] <= CAPS[run]


@pytest.mark.parametrize("run", CAPS)
def test_an_interrupted_run_resumes_with_no_new_flag_and_is_scored(done, run):
    planned = steps_of(run).to_json() | {"steps": 6}
    result = done(*resume(run))
    assert (result["steps_lost"], steps_of(run).to_json()) == (1, planned)
    stated = verify(f"{run}/model").record
    assert CAPS[run] - 0.02 < stated["epsilon"] <= CAPS[run] and bool(stated["scores"]) == (run == "scored")
    scores = done("eval", "zeroshot" if run == "classes" else "retrieval", "--run", run)
    assert scores["metrics"] == {name: result["tuned"][name] for name in scores["metrics"]}


def test_a_finished_release_verifies_and_is_left_as_it_is(done):
    before = files_in(Path("finished/model"))
    assert done("verify", "finished/model")["epsilon"] == 8
    scores = done("eval", "retrieval", "--run", "finished")["metrics"]
    assert {name: scores[name] for name in scores if not name.endswith("_mrr")} == done(*resume("finished"))["tuned"]
    done("export", "finished", "--output", "again")
    assert verify("again").record["events"] == record_of(Path("finished/model"))["events"]
    assert files_in(Path("finished/model")) == before


def test_a_moved_account_shows_its_jobs_and_pays_for_the_rest_of_one(done):
    shown = done("account", "show", "account")
    assert (shown["epsilon"], [entry["open"] for entry in shown["entries"]]) == (8, [False, True])
    assert shown["used"] == pytest.approx(0.4, abs=0.005)
    Path("account").rename("elsewhere")
    done(*resume("paid"), "--account", "elsewhere")
    entry = Account("elsewhere").entries[-1]
    assert not entry.is_open and entry.books["run"] == (steps_of("paid"),)


@pytest.mark.parametrize("budget", [("--account", "account", "--share", 0.2), ("--epsilon", 1)])
def test_a_release_is_trained_on_from(done, budget):
    accepted = "--accept", "person-key", "--accept", "shared-image"  # a new job is checked by today's rules
    flags = "--data", "scans.csv", "--tune", "head", "--steps", 1, "--declared-units", 16, "--output", "next"
    done("train", "--model", "finished/model", *flags, *budget, *accepted)
    stated, is_paid = verify("next/model").record, "--account" in budget
    assert stated["runs"][0]["events"] == record_of(Path("finished/model"))["events"]
    assert stated["epsilon"] == 8 if is_paid else 8 < stated["epsilon"] < 9.1
    assert Account("account").used == pytest.approx(0.4 + 0.2 * is_paid, abs=0.01)


@pytest.mark.parametrize("run", ["paths", "scored"])
def test_an_interrupted_run_is_adopted_and_resumes_through_the_account(done, run):
    done("account", "open", "new", "--epsilon", 12, "--image-key", "path")
    done("account", "adopt", "new", run)
    assert done(*resume(run))["epsilon"] == verify(f"{run}/model").recomputed_epsilon == 12
    [entry] = Account("new").entries
    assert not entry.is_open and steps_of(run) in entry.books["run"]
