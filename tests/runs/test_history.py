"""What a run has spent, by its folder alone."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

from dpclip import UserError
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.composition import total
from dpclip.privacy.ledger import Ledger
from dpclip.runs import history
from dpclip.runs.folder import RunFolder

TESTS = Path(__file__).parents[1]
STORED = sorted(path.parents[1] for path in TESTS.glob("format_?/*/private/ledger.json"))


def read(root):
    return history.read(RunFolder(root))


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("root", STORED, ids=lambda root: f"{root.parent.name}/{root.name}")
def test_stored_runs_are_read_and_left_as_they_are(root):
    before, found = contents(root), read(root)
    assert contents(root) == before
    assert found.id == json.loads((root / "private/fingerprints.json").read_text())["run_id"]
    assert found.run.events == Ledger(root / "private/ledger.json", resume=True).events
    assert found.run.private and found.ancestors == [] and found.later_scores == ()
    assert (found.run.count.kind == "exact") == (root.parent.name == "format_1")
    assert bool(found.run.account) == (root.name in ("paid", "finished"))


def test_a_finished_run_comes_to_what_it_states_even_with_an_older_ledger(trainer, rows, done, parquet):
    first = trainer(declared_units=None, eval_fraction=0.3, private_scores=True).train()
    root = first.model_folder.parent
    ledger = json.loads((path := root / "private/ledger.json").read_text())
    path.write_text(json.dumps(ledger | {"events": []}))
    found = read(root)
    assert total([found.run]).epsilon == first.epsilon
    assert found.run.held_out_events and found.run.count.epsilon == 0.1
    done("eval", "retrieval", "--model", first.model_folder, "--data", parquet, "--epsilon", 1)
    assert len(read(root).later_scores) == 2


@pytest.mark.parametrize("is_paid", [False, True])
def test_a_killed_run_is_the_same_with_and_without_its_checkpoint(stop, tmp_path, is_paid):
    account = Account.create(tmp_path / "account", Cap(8.0, 1e-6), None)
    root = stop(2, steps=3, **{"account": str(account.folder)} if is_paid else {})
    saved = read(root)
    for path in saved.folder.checkpoints:
        path.unlink()
    bare = read(root)
    assert saved.stated and bare.stated is None
    assert vars(bare.run) == vars(saved.run) and bare.ancestors == saved.ancestors == []
    assert saved.run.events[0].steps == 2 and saved.run.account == ((account.id, account.cap) if is_paid else None)


def test_prototypes_show_their_ancestors_until_their_records_are_gone(trainer, done, parquet, tmp_path):
    base, root = trainer().train(), tmp_path / "classifier"
    (tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))
    flags = ["--data", parquet, "--labels", tmp_path / "labels.txt", "--epsilon", 1, "--insecure-seed", 0]
    done("prototypes", "--model", base.model_folder, *flags, "--output", root)
    found = read(root)
    assert [run["epsilon"] for run in found.ancestors] == [base.epsilon] and not found.run.private
    shutil.rmtree(root / "model")
    found.folder.result.unlink()
    assert read(root).ancestors is None and not read(root).run.private


def test_a_killed_run_with_no_noise_has_no_guarantee(stop):
    assert not read(stop(2, steps=3, noise_multiplier=0)).run.private


def test_a_folder_with_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="Cannot tell what the run in"):
        read(tmp_path)
