"""Pushing with the real client to a stand-in for the Hub."""

import json

import pytest
import releases
import tiny
import torch
from huggingface_hub import ModelCard
from model_hub import CUT, Repo
from releases import card_of, files_in, record_of, refusal, rewrite, train_on
from transformers import AutoModel, AutoProcessor

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.release.push import check_destination

hub, release = releases.hub, releases.release  # fixtures

REPO = "org/tuned"
READ, WRITE = ["repo.content.read"], ["repo.content.read", "repo.write"]


def uploaded(hub, repo=REPO):
    return {name: data for name, data in hub.repos[repo].files.items() if name != ".gitattributes"}


def test_a_push_is_one_private_commit_of_the_listed_files(cli, hub, release):
    expected = files_in(release)
    (release / "notes.txt").write_text("patient 7 looks odd")
    status, out, err = cli("push", release, "--repo", REPO, "--json")
    assert status == 0 and "'notes.txt'" in err
    assert json.loads(out)["files"] == {name: len(data) for name, data in expected.items()}
    assert hub.repos[REPO].private and hub.calls.count("commit") == 1 and uploaded(hub) == expected
    inputs = AutoProcessor.from_pretrained(REPO)(
        images=[tiny.picture(0)], text=["a", "b"], padding="max_length", return_tensors="pt"
    )
    remote, local = (AutoModel.from_pretrained(name)(**inputs).logits_per_image for name in (REPO, release))
    assert torch.equal(remote, local)


def test_nothing_planted_reaches_the_hub(cli, hub, models, tmp_path):
    folder = tmp_path / "PLANTED-folder"
    folder.mkdir()
    for split, seeds in {"train": range(12), "validation": range(50, 54)}.items():
        for seed in seeds:
            tiny.picture(seed).save(folder / f"PLANTED-file-{seed}.png")
        columns = {
            "image": [str(folder / f"PLANTED-file-{seed}.png") for seed in seeds],
            "caption": [f"PLANTED-caption {seed} <b>x</b>\n---\nlicense: mit" for seed in seeds],
            "cocoid": [f"PLANTED-key-{seed}" for seed in seeds],
        }
        tiny.Dataset.from_dict(columns).to_parquet(folder / f"{split}.parquet")
    settings = ["--noise-multiplier", 1, "--steps", 2, "--batch-size", 12, "--eval-public", "--push-to-hub", REPO]
    settings += ["--accept", "markup"]
    status, out, _ = cli("train", "--model", models["siglip"], "--data", folder, "--output", folder / "run", *settings)
    assert status == 0 and f"to {REPO}, which is private" in out
    assert uploaded(hub) == files_in(folder / "run/model") and b"model-index" in uploaded(hub)["README.md"]
    fingerprints = json.loads((folder / "run/private/fingerprints.json").read_text())
    secrets = ["PLANTED", str(tmp_path.parent), str(models["siglip"].parent), fingerprints["images"]]
    for data in [*hub.received, *uploaded(hub).values()]:
        assert not [secret for secret in secrets if secret.lower().encode() in data.lower()]


def test_a_dry_run_lists_the_files_and_contacts_no_one(cli, hub, release, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    status, out, _ = cli("push", release, "--repo", REPO, "--dry-run")
    assert status == 0 and all(name in out for name in files_in(release)) and not hub.calls


def test_a_public_repository_needs_the_flag(cli, hub, release):
    hub.repos[REPO] = Repo(private=False)
    assert "--public" in refusal(cli("push", release, "--repo", REPO))
    assert not {"preupload", "upload", "commit"} & set(hub.calls)
    assert "PUBLIC" in cli("push", release, "--repo", REPO, "--public")[1] and uploaded(hub) == files_in(release)
    assert cli("push", release, "--repo", "new", "--public")[0] == 0 and not hub.repos["me/new"].private


def test_a_private_repository_stays_private(cli, hub, release):
    hub.repos[REPO] = Repo(private=True)
    _, out, err = cli("push", release, "--repo", REPO, "--public")
    assert "which is private" in out and "stays private" in err and hub.repos[REPO].private


def test_what_cannot_be_pushed_contacts_no_one(cli, hub, release, trainer, monkeypatch):
    seeded = trainer(insecure_seed=0).train().model_folder
    assert "NO privacy guarantee" in refusal(cli("push", seeded, "--repo", REPO))
    assert f"Did you mean {seeded}?" in refusal(cli("push", seeded.parent, "--repo", REPO))
    assert "dpclip export" in refusal(cli("push", seeded.parent / "private", "--repo", REPO))
    assert "no Hub id" in refusal(cli("push", release, "--repo", "a/b/c"))
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal(cli("push", release, "--repo", REPO))
    rewrite(release, epsilon=0.5)
    assert "fails verification" in refusal(cli("push", release, "--repo", REPO, "--dry-run"))
    assert not hub.calls


@pytest.mark.parametrize(
    ("route", "fault", "phrase"),
    [
        ("create", 401, "hf auth login"),
        ("commit", 401, "hf auth login"),
        ("commit", 429, "429"),
        ("info", 500, "500"),
        ("validate", 502, "wait a while"),
        ("preupload", 503, "503"),
        ("commit", 500, "500"),
        ("upload", CUT, "Error while uploading"),
        ("commit", CUT, "wait a while"),
    ],
)
def test_a_failed_push_loses_nothing_and_can_be_repeated(cli, hub, release, route, fault, phrase):
    before, hub.faults[route] = files_in(release), [fault] * 1000
    message = refusal(cli("push", release, "--repo", REPO))
    assert phrase in message and f"dpclip push {release} --repo {REPO}" in message
    assert files_in(release) == before and not any(uploaded(hub, name) for name in hub.repos)
    assert (hub.calls.count(route) == 1) == (fault == 401)
    hub.faults.clear()
    assert cli("push", release, "--repo", REPO)[0] == 0 and uploaded(hub) == before


def test_passing_faults_are_tried_again(cli, hub, release):
    hub.faults = {"create": [429], "upload": [CUT, 503], "commit": [500]}
    assert cli("push", release, "--repo", REPO)[0] == 0
    assert not any(hub.faults.values()) and uploaded(hub) == files_in(release) and len(hub.repos[REPO].history) == 2


def test_a_second_release_replaces_the_first_and_nothing_else(cli, hub, release, trainer):
    assert cli("push", release, "--repo", REPO)[0] == 0
    hub.repos[REPO].history.append(hub.repos[REPO].files | {"LICENSE": b"mine"})
    second = trainer(tune="full").train().model_folder
    assert cli("push", second, "--repo", REPO, "--accept", "other-release")[0] == 0
    assert uploaded(hub) == files_in(second) | {"LICENSE": b"mine"} and cli("verify", REPO)[0] == 0
    hub.repos["org/other"] = Repo(True, [{"pytorch_model.bin": b""}])
    assert "could be loaded" in refusal(cli("push", second, "--repo", "org/other", "--accept", "other-release"))
    assert "no code" in refusal(cli("push", second, "--repo", REPO, "--accept", "anything"))


def test_an_unrelated_model_is_not_replaced(cli, hub, release, trainer, models, tmp_path):
    twin = trainer("clip").train().model_folder
    assert record_of(twin)["events"] == record_of(release)["events"]
    for name, held in {"twin": twin, "other": trainer(steps=1).train().model_folder, "plain": models["clip"]}.items():
        hub.repos[repo := f"org/{name}"] = Repo(True, [files_in(held)])
        assert "--accept other-release" in refusal(cli("push", release, "--repo", repo))
        with pytest.raises(UserError, match="--accept other-release"):
            trainer(push_to_hub=repo, output=tmp_path / "run")
        assert uploaded(hub, repo) == files_in(held) and not (tmp_path / "run").exists()
        new = trainer("clip", push_to_hub=repo, accept=["other-release"]).train().model_folder
        assert uploaded(hub, repo) == files_in(new)


def test_a_run_may_replace_its_own_checkpoint_and_its_ancestor(cli, hub, stop, trainer, models, rows, tmp_path):
    def pushes(folder):
        status, _, errors = cli("push", folder, "--repo", REPO)
        assert (uploaded(hub) == files_in(folder)) == (status == 0) == ("other-release" not in errors), errors
        return status == 0

    run, early, licensed = stop(2, steps=3), tmp_path / "early", tmp_path / "licensed"
    assert cli("export", run, "--model", models["siglip"], "--output", early)[0] == 0 and pushes(early)
    check_destination(REPO, public=False, is_resumed=True)
    assert not pushes(trainer(steps=3, noise_multiplier=2).train().model_folder)
    finished = trainer(output=run, steps=3, resume=True).train().model_folder
    assert pushes(finished) and pushes(finished) and not pushes(early)
    assert cli("export", run, "--model", models["siglip"], "--license", "mit", "--output", licensed)[0] == 0
    assert pushes(licensed)
    descendant = train_on(finished, rows, tmp_path / "next", push_to_hub=REPO).train().model_folder
    assert uploaded(hub) == files_in(descendant) and not pushes(finished)


def test_a_push_that_would_fail_is_caught_before_training(hub, trainer, tmp_path, monkeypatch):
    def assert_refused(phrase, **settings):
        with pytest.raises(UserError, match=phrase):
            trainer(**{"push_to_hub": REPO, "output": tmp_path / "run"} | settings)
        assert not (tmp_path / "run").exists()

    for settings in ({"insecure_seed": 0}, {"method": "nonprivate"}, {"noise_multiplier": 0}):
        assert_refused("NO privacy guarantee", **settings)
    hub.repos["me/open"] = Repo(private=False)
    assert_refused("--public", push_to_hub="open")
    assert_refused("is for --push-to-hub", push_to_hub=None, public=True)
    hub.role = "read"
    assert_refused("may only read")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert_refused("refuses the token")
    monkeypatch.delenv("HF_TOKEN")
    assert_refused("no Hub token")
    assert set(hub.calls) == {"whoami", "info"}


def test_a_run_outlives_a_hub_that_is_down(hub, trainer, tmp_path):
    hub.faults = {"whoami": [503], "create": [503] * 3}
    settings = {"push_to_hub": REPO, "output": tmp_path / "run"}
    with pytest.raises(UserError, match=r"(?s)dpclip push.*training itself is finished.*ε = "):
        trainer(**settings).train()
    finished = files_in(tmp_path / "run/model")
    assert trainer(**settings, resume=True).train().pushed["private"] and uploaded(hub) == finished


def test_a_base_on_the_hub_gives_its_id_its_licence_and_its_ledger(cli, hub, models, rows, tmp_path):
    card = b"---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n"
    hub.repos["org/base"] = Repo(False, [files_in(models["clip"]) | {"README.md": card}])
    first = train_on("org/base", rows, tmp_path / "first", push_to_hub=REPO).train()
    data = ModelCard(card_of(first.model_folder)).data
    assert (data.base_model, data.license, data.license_name, data.license_link) == ("org/base", "other", "own", None)
    second = train_on(REPO, rows, tmp_path / "second", license="No-Such-Licence", accept=["unknown-license"]).train()
    assert second.epsilon > first.epsilon and record_of(second.model_folder)["base_model"] == REPO
    assert "--license" in refusal(cli("push", second.model_folder, "--repo", "org/second"))
    assert cli("export", tmp_path / "second", "--model", REPO, "--license", "MIT", "--output", tmp_path / "mit")[0] == 0
    assert cli("push", tmp_path / "mit", "--repo", "org/second")[0] == 0


def test_verify_reads_one_commit_of_a_hub_id(cli, hub, release):
    assert "could not be fetched" in refusal(cli("verify", REPO))
    repo = hub.repos[REPO] = Repo(True)
    assert "no dpclip release" in refusal(cli("verify", REPO))
    repo.history.append(repo.files | files_in(release))
    good = json.loads(cli("verify", REPO, "--json")[1])
    assert good["recomputed_epsilon"] == record_of(release)["epsilon"] and good["commit"] == repo.commit()[0]
    repo.history.append(repo.files | {"model.safetensors": b"other weights"})
    assert "model.safetensors has changed" in refusal(cli("verify", REPO))
    assert cli("verify", REPO, "--revision", good["commit"])[0] == 0


def test_the_trainer_pushes_on_request(hub, models, rows, tmp_path):
    run = DPTrainer(models["clip"], DPConfig(output=tmp_path / "run", noise_multiplier=1, steps=2, batch_size=12), rows)
    with pytest.raises(UserError, match="no tuned model yet"):
        run.push_to_hub(REPO)
    folder = run.train().model_folder
    assert not hub.calls and run.push_to_hub(REPO).private and uploaded(hub) == files_in(folder)


@pytest.mark.parametrize(
    ("repo", "scopes", "may"),
    [
        ("org/new", [("org", "org", WRITE)], True),
        ("Org/new", [("org", "org", ["repo.contribute.write"])], True),
        ("new", [("user", "me", WRITE)], True),
        ("org/new", [("a later kind", "group", WRITE)], True),
        ("org/new", [], False),
        ("org/new", [("user", "me", WRITE), ("org", "org", [*READ, "discussion.write"])], False),
        ("org/new", [("model", "org/other", WRITE), ("dataset", "org/new", WRITE)], False),
        ("new", [("org", "org", WRITE), ("user", "me", READ)], False),
    ],
)
def test_a_new_repository_needs_a_scope_that_covers_it(hub, caplog, repo, scopes, may):
    hub.role, hub.scopes = "fineGrained", scopes
    if may:
        check_destination(repo, public=False)
    else:
        with pytest.raises(UserError, match=r"may not write to \w+/new.*token settings"):
            check_destination(repo, public=False)
    assert hub.calls == ["whoami", "info"] and "Cannot check" not in caplog.text


@pytest.mark.parametrize("role", ["fineGrained", "write"])
def test_the_hub_is_asked_about_an_existing_repository_before_training(hub, trainer, tmp_path, caplog, role):
    hub.role, hub.repos["org/old"] = role, Repo(private=True, writable=False)
    with pytest.raises(UserError, match="may not write to org/old"):
        trainer(push_to_hub="org/old", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    hub.faults["may_write"] = [503]
    check_destination("org/old", public=False)
    assert caplog.text.count("Cannot check") == 1
    hub.repos["org/old"].writable = True
    check_destination("org/old", public=False)
    assert caplog.text.count("Cannot check") == 1 and set(hub.calls) == {"whoami", "info", "may_write"}


def test_a_new_repository_needs_an_owner_that_the_user_may_write_for(hub):
    hub.orgs["readers"] = "read"
    for repo in ("new", "Me/new", "ORG/new"):
        check_destination(repo, public=False)
    for repo in ("ogr/new", "readers/new"):
        with pytest.raises(UserError, match="nor create it"):
            check_destination(repo, public=False)


def test_the_hub_is_asked_about_the_licence_unless_it_is_down(hub, caplog):
    check_destination(REPO, public=False, licence={"license": "mit"})
    with pytest.raises(UserError, match=r"refuses the card's licence, 'own'.*--license"):
        check_destination(REPO, public=False, licence={"license": "own"})
    hub.faults["validate"] = [503]
    check_destination(REPO, public=False, licence={"license": "own"})
    assert caplog.text.count("Cannot check") == 1


def test_a_push_cannot_follow_an_offline_run(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        check_destination(REPO, public=False)


def test_a_licence_is_checked_before_training(hub, trainer, stop, models, rows, tmp_path):
    hub.repos["org/base"] = Repo(False, [files_in(models["clip"]) | {"README.md": b"---\nlicense: own\n---\n"}])
    new = {"license": "new-1.0", "output": tmp_path / "run"}
    with pytest.raises(UserError, match=r"Did you mean apache-2.0\?.*--accept unknown-license"):
        trainer(license="Apache2", output=tmp_path / "run")
    with pytest.raises(UserError, match=r"refuses the card's licence, 'new-1\.0'"):
        trainer(**new, accept=["unknown-license"], push_to_hub=REPO)
    with pytest.raises(UserError, match="refuses the card's licence, 'own'"):
        train_on("org/base", rows, tmp_path / "run", push_to_hub=REPO)
    assert not (tmp_path / "run").exists()
    stop(2, license="new-1.0", accept=["unknown-license"])
    assert ModelCard(card_of(trainer(**new, resume=True).train().model_folder)).data.license == "new-1.0"


def test_a_release_is_continued_after_an_account_has_adopted_its_runs(done, hub, models, rows, tmp_path):
    small, model = {"noise_multiplier": 3.0, "tune": "head"}, models["clip"]
    for name in ("first", "second"):
        model = train_on(model, rows, tmp_path / name, **small).train().model_folder
    done("push", model, "--repo", REPO)
    done("account", "open", account := tmp_path / "account", "--epsilon", 8, "--delta", 1e-6)
    done("account", "adopt", account, model)
    third = train_on(model, rows, tmp_path / "third", account=str(account), push_to_hub=REPO, **small).train()
    assert third.privacy["runs"][0]["adopted"] and uploaded(hub) == files_in(third.model_folder)
