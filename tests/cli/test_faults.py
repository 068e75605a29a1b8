"""Extreme numbers, paths that cannot be used, and output that cannot be written."""

import errno
import io
import json
import os
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import pytest
from releases import refusal

from dpclip import PrototypeConfig, UserError
from dpclip.config import EvalConfig, PlanConfig
from dpclip.config.base import Numbers, flag, kinds
from dpclip.config.commands import AccountConfig, AuditConfig
from dpclip.config.compare import CompareConfig
from dpclip.config.export import ExportConfig
from dpclip.config.serving import EmbedConfig, SearchConfig

NEEDED = {
    **{kind: {} for kind in (AuditConfig, CompareConfig, EvalConfig, PlanConfig)},
    **{kind: {} for kind in (EmbedConfig, ExportConfig, AccountConfig)},
    PrototypeConfig: {"epsilon": 1},
    SearchConfig: {"text": "a"},
}


@pytest.mark.parametrize("kind", NEEDED)
def test_every_number_has_limits(kind):
    extremes = {int: (10**30, 10**400, -(10**30)), float: (1e308, 1e-320, -1e308, 10**400), Numbers: (1e308, 1e-320)}
    for setting in fields(kind):
        for value in extremes.get(kinds(setting)[0], ()):
            if setting.name != "insecure_seed" and (setting.name, value) != ("blend", 1e-320):  # these do no harm
                with pytest.raises(UserError, match=f"^{flag(setting.name)} (must|is too large|takes|is for)"):
                    kind(**NEEDED[kind] | {setting.name: value})


@pytest.mark.parametrize(
    ("flags", "limits"),
    [("--steps 1e9", "1 to 10,000,000"), ("--image-size 80000", "1 to 4,096"), ("--delta 1e-320", "1e-30 to")],
)
def test_a_refusal_states_the_limits(cli, flags, limits):
    assert limits in refusal(cli("train", "--epsilon", 1, *flags.split()))


@pytest.mark.parametrize(
    "command",
    [
        "train --model {model} --data {closed}/rows.csv --epsilon 1 --output {free}",
        "train --model {closed}/model --data {data} --epsilon 1 --output {free}",
        "train --model {model} --data {data} --epsilon 1 --output {closed}/run",
        "eval retrieval --run {closed}/run",
        "inspect --data {closed}/rows.csv",
        "export {closed}/run --output {free}",
        "verify {closed}/model",
        "push {closed}/model --repo org/tuned --dry-run",
        "account open {closed}/account --epsilon 1",
        "embed --model {model} --data {data} --output {closed}/index.parquet",
    ],
)
def test_a_folder_that_may_not_be_entered_is_one_message(cli, models, parquet, tmp_path, monkeypatch, command):
    closed = tmp_path / "closed"

    def guarded(call):  # permissions do not hold for root
        def checked(path, *arguments, **options):
            if str(path).startswith(f"{closed}/"):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return call(path, *arguments, **options)

        return checked

    closed.mkdir()
    for name in ("stat", "mkdir", "scandir", "open"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    words = command.format(model=models["clip"], data=parquet, closed=closed, free=tmp_path / "free").split()
    assert str(closed) in refusal(cli(*words))


class Unwritable(io.StringIO):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def write(self, text):
        raise OSError(self.code, os.strerror(self.code))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EPIPE, None])
@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_paid_scores_outlive_output_that_cannot_be_written(cli, models, parquet, tmp_path, monkeypatch, code, streams):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        for name in streams:
            patch.setattr(sys, name, Unwritable(code or errno.EIO) if code or name == "stderr" else None)
        outcome = cli("eval", "retrieval", "--model", models["clip"], "--data", parquet, "--epsilon", 1, "--json")
    [copy] = tmp_path.glob("dpclip-scores-*.json")
    assert outcome[0] == 2 and json.loads(copy.read_text())["noisy"]
    assert "stderr" in streams or (str(copy) in outcome[2] and outcome[2].endswith(copy.read_text()))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_any_result_goes_to_stderr_if_stdout_is_full_but_not_if_its_reader_has_left(cli, monkeypatch):
    command = "plan", "--units", 100, "--method", "nonprivate"
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:  # closing it flushes, as an exit does
        patch.setattr(sys, "stdout", full)
        assert "no guarantee" in refusal(cli(*command))
        patch.setattr(sys, "stdout", Unwritable(errno.EPIPE))
        assert cli(*command) == (0, "", "")
