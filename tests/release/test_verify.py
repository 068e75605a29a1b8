"""`dpclip verify` on real releases, changed ones and forged ones."""

import json
import random
import shutil
from pathlib import Path

import pytest
import releases
from releases import card_of, forge, record_of, refusal, rewrite

from dpclip import UserError
from dpclip.release.card import share
from dpclip.release.verify import verify

release = releases.release  # a fixture

FROZEN = Path(__file__).parents[1] / "frozen_release"


def test_a_real_release_passes_and_says_what_that_leaves_open(cli, release):
    epsilon = record_of(release)["epsilon"]
    (release / ".gitattributes").write_text("*.safetensors filter=lfs")
    status, out, _ = cli("verify", release)
    assert status == 0 and f"events give ε = {epsilon}" in out and "does not prove" in out
    report = json.loads(cli("verify", release, "--json")[1])
    assert (report["verified"], report["recomputed_epsilon"], report["unlisted"]) == (True, epsilon, [])


def test_a_change_to_any_file_fails(cli, release):
    for name in record_of(release)["files"]:
        data = (release / name).read_bytes()
        (release / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert f"{name} has changed" in refusal(cli("verify", release))
        (release / name).unlink()
        assert f"{name} is missing" in refusal(cli("verify", release))
        (release / name).write_bytes(data)


def test_weights_without_a_hash_fail(cli, release):
    hashes = record_of(release)["files"]
    rewrite(release, files={name: value for name, value in hashes.items() if name != "model.safetensors"})
    assert "'model.safetensors' is not in privacy.json" in refusal(cli("verify", release))
    rewrite(release, files={name: value for name, value in hashes.items() if name != "README.md"})
    assert "no hash of the card" in refusal(cli("verify", release))


@pytest.mark.parametrize(("by", "version"), [(0.002, "same"), (1, "same"), (0.1, "other")])
def test_a_lowered_epsilon_fails_even_if_every_file_agrees(cli, release, by, version):
    epsilon = record_of(release)["epsilon"]
    forge(release, str(epsilon), str(round(epsilon - by, 3)))
    if version == "other":
        rewrite(release, dpclip="0.0.1")
    message = refusal(cli("verify", release))
    assert f"its events give ε = {epsilon}" in message and message.count("\n  - ") == 1


def test_another_accountant_may_differ_by_its_rounding(release):
    epsilon = record_of(release)["epsilon"]
    forge(release, str(epsilon), str(round(epsilon - 0.005, 3)))
    rewrite(release, libraries={"opacus": "0.1"})
    assert verify(release).recomputed_epsilon == epsilon


@pytest.mark.parametrize("change", [{"steps": 1}, {"noise_multiplier": 2.0}, {"sampling_rate": 1.0}])
def test_a_changed_event_fails(cli, release, change):
    rewrite(release, events=[record_of(release)["events"][0] | change])
    message = refusal(cli("verify", release))
    assert all(phrase in message for phrase in ("events give ε", "does not list the event", "ledger in config.json"))


def test_a_lowered_membership_bound_fails(cli, release):
    rows = record_of(release)["membership_test"]
    forge(release, share(rows[0]["true_positive_rate"]), "2%")
    rewrite(release, membership_test=[rows[0] | {"true_positive_rate": 0.02}, rows[1]])
    assert "bounds a membership test at 2%" in refusal(cli("verify", release))


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("(ε = {epsilon}", "(ε = 0.5", "it says ε = 0.5"),
        ("## Use", "In practice ε ≤ 1.\n\n## Use", "it says ε = 1"),
        ("(ε = {epsilon},", "(", "does not state ε"),
        ("δ = 1e-05", "δ = 1e-09", "it says δ = 1e-09"),
        ("epsilon: {epsilon}", "epsilon: 0.5", "metadata is not"),
        ("32 images", "3200 images", "another number of units"),
        ("32 images", "32 patients", "another unit"),
        ("| {rate} |", "| 1.5% |", "true-positive rate"),
        ("noise multiplier 1.0", "noise multiplier 11.0", "does not list the event"),
        ("library_name:", "[library_name:", "cannot be read"),
    ],
)
def test_a_card_that_disagrees_fails_even_with_the_right_hash(cli, release, old, new, phrase):
    stated = record_of(release)
    old = old.format(epsilon=stated["epsilon"], rate=share(stated["membership_test"][0]["true_positive_rate"]))
    forge(release, old, new, ["README.md"])
    message = refusal(cli("verify", release))
    assert "the card disagrees" in message and phrase in message and "has changed" not in message


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"count": {"kind": "laplace", "epsilon": -1.0}}, "no count that"),
        ({"format_version": 4}, "later dpclip"),
        ({"delta": 0.5}, "between 0 and 1/N"),
        ({"events": []}, "no events"),
        ({"events": [{"kind": "magic"}]}, "no event that this dpclip knows"),
        ({"events": [{"kind": "gaussian", "noise_multiplier": 0}]}, "give no guarantee"),
        ({"epsilon": float("nan")}, "`epsilon`"),
        ({"membership_test": []}, "`membership_test`"),
        ({"image_key": "name"}, "`image_key`"),
        ({"unit": "patient"}, "ledger in config.json"),
        ({"files": {"../private/ledger.json": ""}}, "`files`"),
        ({"files": {"/etc/hostname": ""}}, "`files`"),
    ],
)
def test_an_impossible_record_is_refused(cli, release, fields, phrase):
    rewrite(release, **fields)
    assert phrase in refusal(cli("verify", release))


def test_a_record_is_read_in_any_unicode_encoding_but_not_with_two_epsilons(release):
    file = release / "privacy.json"
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert verify(release).record == json.loads(text)
    file.write_text(text.replace("{", '{"epsilon": 0.1,', 1))
    with pytest.raises(UserError, match="'epsilon' is given twice"):
        verify(release)


def test_no_damage_to_a_record_gives_a_traceback(tmp_path):
    folder, chance = shutil.copytree(FROZEN, tmp_path / "release"), random.Random(0)
    junk, refused = [None, True, -1, "x", [], {}, [[]], [{}], {"a": []}, 10**400], 0
    for _ in range(150):
        stated = holder = record_of(FROZEN)
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and chance.random() < 0.8):
                break
            holder = holder[key]
        holder[key] = chance.choice(junk)
        (folder / "privacy.json").write_text(json.dumps(stated))
        try:
            assert verify(folder).record["epsilon"] == record_of(FROZEN)["epsilon"]
        except UserError:
            refused += 1
    assert refused > 75


def test_the_runs_must_agree_with_the_total(cli, tmp_path):
    folder = shutil.copytree(FROZEN, tmp_path / "release")
    forge(folder, str(record_of(FROZEN)["runs"][0]["epsilon"]), "0.25")
    rewrite(folder, sensitivity=0.5, delta=1e-9)
    message = refusal(cli("verify", folder))
    assert all(phrase in message for phrase in ("run 1 states an ε", "last run in 'sensitivity'", "runs give δ"))


def test_a_release_of_format_1_passes_for_ever():
    """Never write these files again: they stand for the releases that people have published."""
    verified = verify(FROZEN)
    assert len(verified.record["runs"]) == 2 and "gaussian" in {event["kind"] for event in verified.record["events"]}
    assert f"ε = {verified.record['epsilon']}" in card_of(FROZEN)
