"""A command imports only what it uses."""

import json
import subprocess
import sys
from pathlib import Path

from dpclip.methods import METHODS
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.entries import Entry
from dpclip.privacy.events import PoissonGaussian

RELEASE = Path(__file__).parents[1] / "format_2/finished/model"
FOR_SOME_RUNS = {"peft", "sklearn", "matplotlib", "evaluate"}
FOR_MODELS_AND_DATA = FOR_SOME_RUNS | {"transformers", "accelerate", "datasets", "pandas", "pyarrow"}
PROGRAM = """
import json, sys
from dpclip.cli import main
assert not any(map(main, json.loads(sys.argv[1])))
print(*sys.modules)
"""


def imported_by(*commands):
    arguments = [sys.executable, "-c", PROGRAM, json.dumps([list(map(str, command)) for command in commands])]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_showing_an_account_needs_no_accountant(tmp_path):
    account = Account.create(tmp_path / "account", Cap(8.0, 1e-5), None)
    account.reserve(Entry("job", 0.5, None, dict.fromkeys(("who", "when", "job", "run"), "a")))
    account.record("job", "run", [], [PoissonGaussian(0.25, 2.0, 3)])
    imported = imported_by(["account", "show", account.folder])
    assert not imported & (FOR_MODELS_AND_DATA | {"opacus", "torch", "scipy.special", "huggingface_hub"})


def test_plans_accounts_and_releases_need_no_library_for_models_or_data(tmp_path):
    plan, account = ["plan", "--units", 300, "--epsilon", 1], tmp_path / "account"
    imported = imported_by(
        ["account", "open", account, "--epsilon", 8],
        [*plan, "--account", account],
        *([*plan, "--method", method, "--tune", "head"] for method in METHODS),
        ["verify", RELEASE],
        ["push", RELEASE, "--repo", "owner/model", "--dry-run"],
    )
    assert "opacus" in imported and not imported & FOR_MODELS_AND_DATA


def test_inspecting_data_needs_no_torch(parquet):
    assert not imported_by(["inspect", "--data", parquet]) & {"torch", "transformers"}


def test_a_search_needs_only_what_loads_the_model(done, models, parquet, tmp_path):
    done("embed", "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "index")
    imported = imported_by(["search", tmp_path / "index", "--text", "a cat"])
    unneeded = FOR_SOME_RUNS - {"sklearn"} | {"opacus", "datasets"}  # transformers 5.17 imports scikit-learn itself
    assert "transformers" in imported and not imported & unneeded
