"""`--help` fits a screen and starts at once, and `--help-all` has every flag."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import fields

import pytest
import scripts

from dpclip.cli import COMMANDS, main
from dpclip.cli.command import Group
from dpclip.config import CompareConfig, DPConfig, flag

SCRIPTS = [f"{folder}/{path.name}" for folder in ("recipes", "eval") for path in scripts.ROOT.glob(f"{folder}/*.py")]
NAMES = [command.name for command in COMMANDS]
NAMES += [f"{group.name} {one.name}" for group in COMMANDS if isinstance(group, Group) for one in group.commands]


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def help_of(name, how="--help"):
    if name.endswith(".py"):
        return scripts.run(name, how)[1]
    with redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit, match="0"):
        main([*name.split(), how])
    return out.getvalue()


def flags_in(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.M))


@pytest.mark.parametrize("name", ["", *NAMES, *sorted(SCRIPTS)])
def test_help_fits_one_screen(name):
    lines = help_of(name).splitlines()
    assert 4 < len(lines) <= (24 if name == "train" else 30)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(("name", "config_class"), [("train", DPConfig), ("recipes/compare.py", CompareConfig)])
def test_help_has_the_common_settings_and_help_all_has_all(name, config_class):
    always = {"--help-all", "--config", "--json"}
    common = {flag(setting.name) for setting in fields(config_class) if setting.metadata["common"]}
    assert flags_in(help_of(name)) == common | always >= {"--model", "--data", "--unit-column", "--output"}
    assert flags_in(help_of(name, "--help-all")) == {flag(setting.name) for setting in fields(config_class)} | always


def test_help_all_has_whole_texts_and_a_recipes_own_defaults():
    short, whole = (" ".join(help_of("recipes/chest_xray.py", how).split()) for how in ("--help", "--help-all"))
    assert "such as a patient (default: patient)" in short and "are one unit (default: patient)" in whole
    assert "for the card (default: on)" in whole and "(default: a chest x-ray showing {}.)" in whole


def test_help_imports_no_heavy_library_and_survives_a_terminal_without_greek():
    light = [name for name in SCRIPTS if name != "recipes/chest_xray_table.py"]
    program = (
        f"import scripts, sys; assert not any(scripts.run(name, '--help')[0] for name in {light})\n"
        "import atexit, runpy; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "runpy.run_module('dpclip', run_name='__main__')"
    )
    path = os.pathsep.join([str(scripts.ROOT), str(scripts.ROOT / "tests/cli")])
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": path}
    command = [sys.executable, "-c", program, "train", "--help-all"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = set(done.stderr.split())
    assert "dpclip.config" in imported and not imported & {"torch", "transformers", "datasets", "numpy", "pydantic"}
    assert r"AdamW's \u03b2" in " ".join(done.stdout.split())
