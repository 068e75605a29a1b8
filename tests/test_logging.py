"""No part of dpclip sets up the logging of the program that uses it, as a plain import of Opacus would."""

import subprocess
import sys

PROGRAM = """
import importlib, logging, pkgutil, sys
import dpclip
from dpclip.cli import main

model, data, run = sys.argv[1:]
assert main(["train", "--model", model, "--data", data, "--epsilon", "8", "--accept", "no-gain", "--output", run]) == 0
assert main(["verify", f"{run}/model"]) == 0
for module in pkgutil.walk_packages(dpclip.__path__, "dpclip."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print("opacus" in sys.modules, logging.root.handlers, logging.getLevelName(logging.root.level))
"""


def test_a_run_and_every_module_leave_the_root_logger_alone(models, parquet, tmp_path):
    command = [sys.executable, "-c", PROGRAM, models["clip"], parquet, tmp_path / "run"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == "True [] WARNING"
