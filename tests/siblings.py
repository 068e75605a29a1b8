"""Helpers for the tests of related runs and of the review page."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
import tiny
from releases import train_on

_TRAINED = []


def people(start=0, count=32):
    return tiny.dataset(count, start).add_column("patient", [f"p{number}" for number in range(start, start + count)])


@pytest.fixture
def first(models, tmp_path, tmp_path_factory):
    """A finished run on `people()`, in `tmp_path/runs`. It has a noisy count."""
    if not _TRAINED:
        _TRAINED.append(tmp_path_factory.mktemp("siblings") / "first")
        train_on(models["clip"], people(), _TRAINED[0], unit_column="patient", declared_units=None, delta=1e-5).train()
    return shutil.copytree(_TRAINED[0], tmp_path / "runs/first")


@pytest.fixture
def beside(models, tmp_path):
    """Trains another run into `tmp_path/runs`, and gives its folder."""

    def train(name, rows=None, base=None, **settings):
        settings = {"unit_column": "patient", "tune": "head", "model": str(base or models["clip"])} | settings
        return train_on(None, rows or people(), tmp_path / "runs" / name, **settings).train().model_folder.parent

    return train


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def twin(root, name):
    """Another run that happens to have the same record."""
    copy = Path(shutil.copytree(root, root.parent / name))
    edit(copy / "private/fingerprints.json", run_id=uuid.uuid4().hex)
    return copy
