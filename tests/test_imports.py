"""Imports go one way, and use no other library's insides. Those in functions and for type checking count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import dpclip

ROOT = Path(dpclip.__file__).parent
# Each may import from the lines above its own, and from nothing else of dpclip.
LAYERS = [
    ["privacy", "gradients", "utils", "version"],
    ["config"],
    ["data"],
    ["models"],
    ["encoding"],
    ["release"],
    ["runs"],
    ["methods", "evaluation"],
    ["training"],
    ["audit", "comparison", "prototypes", "serving"],
    ["cli"],
    ["", "__main__"],
]
PATHS = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
TREES = {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for name, path in PATHS.items()}


def imports(module):
    """The modules that it names, those of other libraries with what it takes from them."""
    package = module if f"{module}.__init__" in PATHS else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module]))
            for whole in (f"{source}.{alias.name}" for alias in node.names):
                yield source if source in TREES and whole not in TREES else whole


def package_of(module):
    return [*module.split("."), ""][1]


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: set(imports(module)) & set(TREES) for module in TREES}).prepare()


def test_packages_import_in_one_direction():
    height = {package: place for place, layer in enumerate(LAYERS) for package in layer}
    assert set(height) == set(map(package_of, TREES))
    edges = {(package_of(one), package_of(other)) for one in TREES for other in imports(one) if other in TREES}
    assert {(user, used) for user, used in edges if user != used and height[used] >= height[user]} == set()


@pytest.mark.parametrize("package", ["privacy", "gradients"])
def test_what_a_privacy_review_covers_knows_no_model_library(package):
    libraries = {name.partition(".")[0] for one in TREES if package_of(one) == package for name in imports(one)}
    assert "torch" in libraries and not libraries & {"transformers", "peft", "datasets", "accelerate"}


def test_importing_dpclip_leaves_the_programs_logging_alone():
    """A handler on the root logger prints pydicom's tracebacks, and turns the user's own `basicConfig` off."""
    code = (
        "import logging; from dpclip import DPTrainer; from dpclip.privacy.accounting import Cap\n"
        "Cap(8.0, 1e-5).epsilon_for_share(1); print(logging.root.handlers)"  # that imports Opacus
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_nothing_private_of_another_library_is_used_or_patched():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name not in ("_replace", "_exit")  # both public

    foreign = {name for module in TREES for name in imports(module) if name not in TREES}
    assert {name for name in foreign if "mock" in name or any(map(is_private, name.split(".")))} == set()
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)}
    # torch documents its `_foreach` operations.
    hook_tables = {f"_{scope}forward_{kind}hooks" for scope in ("", "global_") for kind in ("", "pre_")}  # none public
    assert {name for name in read - own if not name.startswith("_foreach_")} == hook_tables
