"""No part of dpclip sets up the logging of the program that uses it, as a plain import of Opacus would."""

import importlib
import logging
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor

import launching

import dpclip
from dpclip.cli import main


def _use_everything(model, data, run):
    flags = ["--model", model, "--data", data, "--epsilon", "8", "--accept", "no-gain", "--output", run]
    assert main(["train", *flags]) == 0
    assert main(["verify", f"{run}/model"]) == 0
    for module in pkgutil.walk_packages(dpclip.__path__, "dpclip."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return "opacus" in sys.modules, len(logging.root.handlers), logging.root.level


def test_a_run_and_every_module_leave_the_root_logger_alone(models, parquet, tmp_path):
    with ProcessPoolExecutor(1, launching._CONTEXT) as process:  # in this one, pytest has set up logging
        found = process.submit(_use_everything, str(models["clip"]), str(parquet), str(tmp_path / "run"))
        assert found.result(timeout=300) == (True, 0, logging.WARNING)
