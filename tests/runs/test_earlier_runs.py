"""A job against the runs before it: the one that made its base model, and those of its account."""

import io
import shutil
from pathlib import Path

import pytest
import tiny
from datasets import Dataset
from releases import refusal

from dpclip.privacy.account import Account

STEP = ["--steps", 1, "--tune", "head", "--declared-units", 12]
BY_PATIENT, DISJOINT = ["--unit-column", "patient"], ["--disjoint-units"]
AS_PUBLIC = [
    ("train", *STEP, "--eval-public", "--eval-data"),
    ("train", *STEP, "--public-eval-data"),
    ("train", *STEP, "--method", "anchored", "--negatives"),
    ("prototypes", "--labels", "labels.txt", "--variant", "public", "--candidates"),
]


def table(name, start=0, kind="PNG", **columns):
    files, seeds = [io.BytesIO() for _ in range(12)], range(start, start + 12)
    for seed, file in zip(seeds, files, strict=True):
        tiny.picture(seed).save(file, kind)
    rows = {"image": [file.getvalue() for file in files], "caption": [f"thing {seed}" for seed in seeds]}
    rows |= {"label": ["a", "b"] * 6, "patient": [f"k{seed}" for seed in seeds]} | columns
    Dataset.from_dict({key: cells for key, cells in rows.items() if cells}).to_parquet(name := f"{name}.parquet")
    return name


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    Path("base").symlink_to(models["clip"])
    Path("labels.txt").write_text("a\nb")


@pytest.fixture
def train(done):
    def run(output, data, *flags, model="base"):
        return done("train", "--model", model, "--data", data, *STEP, *flags, "--output", output)

    return run


@pytest.mark.parametrize("earlier", ["base model", "grandparent", "no record", "account"])
def test_an_earlier_runs_private_data_is_never_taken_as_public(cli, train, earlier):
    flags, model = [*BY_PATIENT, "--epsilon", 1], "first/model"
    if earlier == "account":
        assert cli("account", "open", "account", "--epsilon", 8, *BY_PATIENT)[0] == 0
        flags, model = [*flags, "--account", "account"], "base"
    train("first", table("old"), *flags)
    copies = ["old.parquet", table("same-people", 200, patient=[f"K{n}" for n in range(12)])]
    copies += [table("same-images", patient=None)]
    if earlier == "grandparent":
        model = train("second", table("between", 100), *flags, *DISJOINT, model=model)["model"]
    elif earlier != "account":
        copies += [table("saved-again", kind="BMP", patient=None)]
    if earlier == "no record":
        Path("first/private/units.npz").unlink()
    flags += ["--model", model, "--data", table("new", 50), "--output", "run"]
    for (command, *public), copy in [*((own, copies[0]) for own in AS_PUBLIC), *((AS_PUBLIC[0], x) for x in copies)]:
        message = refusal(cli(command, *flags, *public, copy))
        assert "is for public data" in message and "--accept" not in message and not Path("run").exists()
    assert "is for public data" in refusal(cli("inspect", *flags, "--public-eval-data", "old.parquet"))
    assert cli("train", *flags, *AS_PUBLIC[0][1:], table("public", 300))[0] == 0


def test_data_that_was_trained_on_with_no_guarantee_may_be_public(train):
    train("first", table("open"), "--method", "nonprivate")
    flags = [*BY_PATIENT, "--epsilon", 1, *DISJOINT, "--method", "anchored", "--negatives", "open.parquet"]
    assert train("second", table("new", 50), *flags, model="first/model")["epsilon"] <= 1
    assert train("third", table("newer", 100), *flags, model="second/model")["epsilon"] <= 1


@pytest.mark.parametrize("ids", [None, list(range(12))])
def test_the_same_images_saved_again_are_not_disjoint(cli, train, ids):
    train("first", table("old", patient=None, cocoid=ids), "--epsilon", 1)
    flags = ["--model", "first/model", *STEP, "--epsilon", 1, *DISJOINT, "--output", "run", "--data"]
    again = table("again", kind="BMP", patient=None, cocoid=ids)
    for command in ("train", "inspect"):
        assert "saved again, despite --disjoint-units" in refusal(cli(command, *flags, again))
    assert cli("train", *flags, table("new", 50, patient=None, cocoid=ids))[0] == 0  # each export counts from 0


@pytest.mark.parametrize("has_record", [True, False])
def test_new_data_in_the_old_datas_place_is_disjoint(train, has_record):
    flags = [*BY_PATIENT, "--epsilon", 1]
    train("first", table("monthly"), *flags)
    if not has_record:
        Path("first/private/units.npz").unlink()
    assert train("second", table("monthly", 50), *flags, *DISJOINT, model="first/model")["epsilon"] <= 1


def jobs(model, *flags):
    common = ["--model", model, "--data", "old.parquet", *BY_PATIENT, *flags]
    yield "train", *common, *STEP, "--output", "run"
    yield "prototypes", *common, "--labels", "labels.txt", "--output", "run"
    yield "eval", "retrieval", *common


def test_a_restored_account_is_not_spent_again_on_its_own_model(cli, train):
    assert cli("account", "open", "account", "--epsilon", 8, *BY_PATIENT)[0] == 0
    file, flags = Path("account/account.json"), ["--account", "account", "--share", 0.8]
    backup = file.read_bytes()
    train("first", table("old"), *BY_PATIENT, *flags)
    shutil.copytree("first/model", "elsewhere/copy")
    for job in jobs("first/model", *flags):
        file.write_bytes(backup)
        assert "does not fit" in refusal(cli(*job)) and Account("account").used > 0.79
    file.write_bytes(backup)
    for job in jobs("elsewhere/copy", *flags):
        assert "older copy" in refusal(cli(*job)) and not Account("account").entries


def test_weights_that_are_not_those_of_the_record_get_no_budget(cli, train):
    train("private", table("old"), *BY_PATIENT, "--epsilon", 1)
    train("open", "old.parquet", "--method", "nonprivate")
    shutil.copy("open/model/model.safetensors", "private/model")
    for job in jobs("private/model", "--epsilon", 1):
        assert "is not what dpclip wrote" in refusal(cli(*job))
