"""Fixtures and helpers for the tests of a release."""

import hashlib
import json
import shutil

import model_hub
import pytest

from dpclip import DPConfig, DPTrainer

_SETTINGS = {"noise_multiplier": 1.0, "steps": 2, "batch_size": 12, "group_size": 4, "precision": "fp32"}
_SETTINGS |= {"method": "gcl", "declared_units": 32}
_TRAINED = []


@pytest.fixture
def release(models, rows, tmp_path, tmp_path_factory):
    """A copy of one real private run's model folder."""
    if not _TRAINED:
        config = DPConfig(output=tmp_path_factory.mktemp("released"), **_SETTINGS)
        _TRAINED.append(DPTrainer(models["clip"], config, rows).train().model_folder)
    return shutil.copytree(_TRAINED[0], tmp_path / "release")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with model_hub.standing_in(monkeypatch, tmp_path / "hub-home") as stand_in:
        yield stand_in


def train_on(base, rows, output, **settings):
    return DPTrainer(base, DPConfig(output=output, **_SETTINGS | settings), rows)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record_of(folder):
    return json.loads((folder / "privacy.json").read_bytes())


def card_of(folder):
    return (folder / "README.md").read_bytes().decode()


def rewrite(folder, **fields):
    (folder / "privacy.json").write_text(json.dumps(record_of(folder) | fields))


def forge(folder, old, new, names=("README.md", "config.json", "privacy.json")):
    """Replaces text in these files, and brings the hashes up to date."""
    assert any(old.encode() in (folder / name).read_bytes() for name in names), old
    for name in names:
        (folder / name).write_bytes((folder / name).read_bytes().replace(old.encode(), new.encode()))
    listed = record_of(folder)["files"]
    rewrite(folder, files={name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in listed})


def refusal(outcome):
    status, out, err = outcome
    assert (status, out) == (2, ""), err
    return err[err.index("error: ") :]
