"""The runs on the same data in one folder, and their total."""

import json
import shutil
from pathlib import Path

import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld
from releases import files_in, record_of
from siblings import beside, edit, first, people, twin  # noqa: F401

from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.runs import related
from dpclip.runs.folder import RunFolder

# ruff: noqa: F811


def find(root):
    return related.find(RunFolder(root))


def names(found):
    return sorted(member.name for member in found.members)


def independent(*ledgers):
    """What Google's accountant makes of these ledgers, with their counts added."""
    accountant, counts = pld.PLDAccountant(value_discretization_interval=1e-3), 0.0
    for path in ledgers:
        stored = json.loads((path if path.suffix == ".json" else path / "private/ledger.json").read_text())
        counts += stored.get("count", {}).get("epsilon", 0)
        for event in stored["events"]:
            one = PoissonSampledDpEvent(event.get("sampling_rate", 1), GaussianDpEvent(event["noise_multiplier"]))
            accountant.compose(one, event.get("steps", 1))
    return accountant.get_epsilon(1e-5) + counts


def assert_comes_to(found, *ledgers):
    expected = independent(*ledgers)
    assert found.guarantee.delta == 1e-5 and expected - 0.002 <= found.guarantee.epsilon <= 1.005 * expected + 0.02


def test_twelve_runs_come_to_their_composition_and_a_copy_counts_once(first):
    runs = [first, *(twin(first, f"run-{number}") for number in range(11))]
    shutil.copytree(first, first.with_name("backup"))
    shutil.copytree(runs[1], first.with_name("backup-2"))
    first.with_name("latest").symlink_to(first)
    for number in range(50):
        first.with_name(f"other-{number}").mkdir()
    found = find(first)
    assert len(found.members) == 12 and not found.unchecked
    assert_comes_to(found, *runs)
    assert find(first.with_name("latest")).guarantee.epsilon == found.guarantee.epsilon


def test_copies_that_were_both_resumed_both_count(first):
    copy = shutil.copytree(first, first.with_name("copy"))
    log = copy / "private/steps.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    assert_comes_to(find(first), first)
    log.write_text(log.read_text() + '{"format_version": 1, "step": 2, "loss": 3}\n')
    assert_comes_to(find(first), first, copy)


def test_one_shared_person_is_enough_and_unfinished_runs_and_later_scores_count(first, beside, done, tmp_path):
    touching, _ = beside("touching", people(31)), beside("apart", people(100))
    people().to_parquet(data := tmp_path / "test.parquet")
    flags = ["--data", data, "--unit-column", "patient", "--epsilon", 2]
    done("eval", "retrieval", "--model", touching / "model", *flags)
    shutil.rmtree(touching / "model")
    for path in (touching / "private/result.json", *touching.glob("private/checkpoint*")):
        path.unlink()
    found = find(first)
    assert [(one.name, one.state) for one in found.members] == [("first", "finished"), ("touching", "unfinished")]
    assert_comes_to(found, first, touching, scores := touching / "private/eval-ledger.json")
    own = [independent(first), independent(touching, scores)]
    assert [one.epsilon for one in found.members] == pytest.approx(own, rel=0.01)


def test_held_out_scores_count_where_they_cost_more(first, beside):
    scored = beside("scored", eval_fraction=0.4, private_scores=True, declared_units=20, batch_size=6)
    sides = independent(first, scored), independent(first, scored / "private/held-out-ledger.json")
    found = find(first)
    assert sorted(one.spent.epsilon for one in found.guarantee.exposures) == pytest.approx(sorted(sides), rel=0.01)


def test_an_ancestor_counts_once_wherever_it_lies(first, beside, tmp_path):
    child = beside("child", base=first / "model")
    second = twin(child, "second")
    kept = shutil.copytree(first, tmp_path / "kept")
    renamed = first.with_name("renamed")
    for move in (lambda: None, lambda: first.rename(renamed), lambda: shutil.rmtree(renamed)):
        move()
        found = find(child)
        assert len(found.members) == 3
        assert_comes_to(found, kept, child, second)
    assert [one.state for one in found.lineage] == ["elsewhere", "finished"]


def test_an_ancestor_elsewhere_is_not_taken_for_a_sibling_with_an_equal_record(first, beside, tmp_path):
    ancestor = twin(first, "../ancestor")
    child = beside("child", base=ancestor / "model")
    assert_comes_to(find(child), ancestor, first, child)
    shutil.rmtree(ancestor / "private")
    edit(first / "model/privacy.json", files=record_of(first / "model")["files"] | {"model.safetensors": "0"})
    assert_comes_to(find(child), first, first, child)


def test_a_disjoint_lineage_comes_to_what_its_card_states(beside):
    public = beside("public", people(200), method="nonprivate", noise_multiplier=None, declared_units=None)
    january = beside("january", base=public / "model", disjoint_units=True)
    february = beside("february", people(100), january / "model", disjoint_units=True)
    for root in (january, february):
        assert names(found := find(root)) == ["february", "january"]
        assert found.guarantee.epsilon == record_of(february / "model")["epsilon"]
    again = twin(january, "again")
    assert_comes_to(find(january), january, again)


def test_the_runs_of_an_account_count_as_its_cap_once(first, beside, tmp_path):
    account = Account.create(tmp_path / "account", Cap(8.0, 1e-5), "patient")
    paid = beside("paid", account=str(account.folder), noise_multiplier=None, share=0.4)
    twin(paid, "paid-too")
    both = find(first).guarantee.epsilon
    shutil.rmtree(paid.with_name("paid-too"))
    assert both == find(first).guarantee.epsilon > 8
    shutil.rmtree(first)
    twin(paid, "paid-too")
    assert find(paid).guarantee.epsilon == 8
    twin(paid, "from-a-restored-account")
    assert find(paid).guarantee is None and related.OVERDRAWN in find(paid).obstacles


@pytest.mark.parametrize("obstacle", [related.NO_GUARANTEE, related.OTHER_UNIT, related.UNKNOWN_COST])
def test_a_sibling_that_cannot_be_added_leaves_no_total(first, beside, obstacle):
    if obstacle == related.UNKNOWN_COST:
        (twin(first, "odd") / "private/ledger.json").write_text("{")
    elif obstacle == related.NO_GUARANTEE:
        beside("odd", insecure_seed=0)
    else:
        beside("odd", unit_column=None, accept=("person-key",))
    found = find(first)
    values = found.to_json()
    assert values["epsilon"] is None and values["epsilon_of_the_rest"] == record_of(first / "model")["epsilon"]
    assert [run["obstacle"] for run in values["runs"]] == [None, obstacle]
    assert f"'odd': {related.OBSTACLES[obstacle]}" in str(found)


def test_a_sibling_whose_data_cannot_be_told_is_named(first):
    odd = twin(first, "odd")
    (odd / "private/units.npz").write_bytes(b"PK")
    assert names(find(first)) == ["first", "odd"]  # by its fingerprints
    (odd / "private/fingerprints.json").unlink()
    shutil.copytree(first / "model", first.with_name("bare") / "model")
    found = find(first)
    assert names(found) == ["first"] and found.unchecked == ["bare", "odd"] and "'bare', 'odd'" in str(found)


def test_a_comparison_with_exact_scores_has_no_guarantee(first):
    inputs = json.loads((first / "private/fingerprints.json").read_text())
    (private := first.with_name("sweep") / "private").mkdir(parents=True)
    identity = {name: inputs[name] for name in ("units", "images", "account")}
    (private / "comparison.json").write_text(json.dumps({"identity": identity}))
    assert find(first).obstacles == {related.NO_GUARANTEE: ["sweep"]}


def test_runs_of_earlier_formats_are_related_by_their_fingerprints():
    found = find(Path(__file__).parents[1] / "format_1/gcl")
    assert names(found) == ["anchored", "gcl", "logit"] and found.unchecked == ["misread"]
    assert found.guarantee.epsilon > max(member.epsilon for member in found.members)


def test_push_says_the_total_whatever_lies_beside_the_run(first, cli, monkeypatch):
    def said():
        status, out, errors = cli("push", first / "model", "--repo", "owner/model", "--dry-run")
        assert status == 0 and "These would go" in out
        return errors

    assert not said()
    twin(first, "second")
    assert f"The 2 runs on this data together come to ε = {find(first).guarantee.epsilon} " in said()
    monkeypatch.setattr(related, "jobs_beside", lambda folder: 1 / 0)
    assert "Cannot add up the other runs" in said()


def test_an_adopted_run_and_its_ancestor_count_under_the_account(first, beside, done, tmp_path):
    child = beside("child", base=first / "model", noise_multiplier=3.0)
    shutil.copytree(child, child.with_name("a-copy"))
    shutil.rmtree(first)
    done("account", "open", account := tmp_path / "account", "--epsilon", 16, "--unit-column", "patient")
    done("account", "adopt", account, child)
    paid = beside("paid", base=child / "model", account=str(account), noise_multiplier=3.0)
    for root in (child, paid, child.with_name("a-copy")):
        found = find(root)
        assert len(found.members) == 3 and found.guarantee.epsilon == 16 and "An account adopted" in str(found)


def test_train_says_the_total_and_publishes_none_of_it(first, beside, caplog):
    second = beside("second")
    figure = str(find(second).guarantee.epsilon)
    assert f"The 2 runs on this data together come to ε = {figure} " in caplog.text
    assert not any(f"ε = {figure}".encode() in content for content in files_in(second / "model").values())


def test_scores_that_an_account_paid_for_count_as_its_cap(first, done, tmp_path):
    account = Account.create(tmp_path / "account", Cap(3.0, 1e-5), "patient").folder
    people().to_parquet(data := tmp_path / "data.parquet")
    flags = ["--data", data, "--unit-column", "patient", "--account", account, "--share", 0.1]
    stated = done("eval", "retrieval", "--model", first / "model", *flags)["privacy"]["with_models"]
    assert find(first).guarantee.epsilon == stated["epsilon"] > 3 and not find(first).is_alone


def test_a_per_unit_account_that_is_overdrawn_has_no_total(beside, cli, tmp_path):
    account = Account.create(tmp_path / "account", Cap(8.0, 1e-5, per_unit=True), "patient").folder
    empty, paid = (
        shutil.copytree(account, tmp_path / "empty"),
        {"account": account, "share": 0.9, "noise_multiplier": None},
    )
    may = beside("may", **paid)
    shutil.rmtree(account)
    empty.rename(account)
    june = beside("june", **paid)
    assert cli("export", may, "--output", tmp_path / "again")[0] == 2
    assert find(june).guarantee is None and "Nothing is left" in cli("account", "show", account)[1]


def test_a_siblings_uncovered_ancestor_may_have_seen_this_data(first, beside, tmp_path):
    (tmp_path / "far").mkdir()
    base = beside("base", method="nonprivate", noise_multiplier=None).rename(tmp_path / "far/base")
    beside("sibling", people(100), base / "model", disjoint_units=True)
    assert find(first).obstacles == {related.NO_GUARANTEE: ["base"]}
    shutil.rmtree(base)
    assert find(first).unchecked


def test_a_sibling_with_an_exact_count_is_not_added(first):
    edit((old := twin(first, "old")) / "private/ledger.json", count={"kind": "exact"})
    edit(old / "model/privacy.json", count={"kind": "exact"})
    assert find(first).obstacles == {related.EXACT_COUNT: ["old"]}


def test_an_export_beside_its_run_is_still_that_run(beside, cli, done, tmp_path):
    account = Account.create(tmp_path / "account", Cap(8.0, 1e-5), "patient").folder
    paid = {"account": account, "noise_multiplier": None}
    done("export", beside("first", share=0.6, **paid), "--blend", 0.5, "--output", half := tmp_path / "runs/half")
    assert find(beside("second", base=half, share=0.3, **paid)).guarantee.epsilon == 8
    assert "The 2 runs on this data" in cli("push", half, "--repo", "me/model", "--dry-run")[2]
    page = done("review", half)
    assert page["page"] == str(tmp_path / "runs/first/private/review-half.html") and page["verified"]
    assert page["sha256"] != done("review", tmp_path / "runs/first")["sha256"]
