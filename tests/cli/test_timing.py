"""benchmarks/commands.py runs, on a tiny model."""

import contextlib
import importlib
import itertools
import sys
from pathlib import Path

import pytest

from dpclip.cli import main


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("commands")


def test_a_whole_process_is_timed_and_one_that_fails_is_not(commands, tmp_path):
    assert commands.account_show_seconds(rounds=1) > 0
    with pytest.raises(RuntimeError, match="Cannot read an account"):
        commands.run(["-m", "dpclip", "account", "show", "missing"], tmp_path)


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
def test_every_command_and_its_stock_script_run(commands, models, monkeypatch, capsys):
    def run_here(arguments, folder):
        """A process of its own would take seconds to import torch."""
        option, program, *words = map(str, arguments)
        with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
            monkeypatch.setattr(sys, "argv", [option, *words])
            assert not (main(words) if option == "-m" else exec(program, {}))

    monkeypatch.setattr(commands, "run", run_here)
    monkeypatch.setattr(commands, "cpu_seconds", clock := itertools.count().__next__)
    monkeypatch.setattr(sys, "argv", ["commands", "--model", str(models["siglip"]), "--rows", "8"])
    commands.main()
    assert [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]] == list(commands.JOBS)
    assert commands.plan_seconds(1, clock) == 1
    assert commands.search_over_loading(str(models["siglip"]), 1, clock) == 1
    assert commands.two_steps_over_embedding(str(models["siglip"]), None, 1, clock) == 1
