"""A new method is one new file."""

import importlib
import textwrap

import pytest

from dpclip import DPConfig, UserError, methods
from dpclip.release.verify import verify


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    """Adds a module to `dpclip.methods`, and gives the method that is found in it."""

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
        importlib.invalidate_caches()
        return methods._method_in(name)

    return add


def test_the_settings_name_the_methods_that_are_found():
    assert {"anchored", "batch", "gcl", "logit", "moments", "nonprivate"} <= set(methods.METHODS)
    assert all(DPConfig(method=name).method == name for name in methods.METHODS)
    with pytest.raises(UserError):
        DPConfig(method="base")


def test_the_example_in_the_docstring_trains_and_verifies(add_file, trainer, monkeypatch):
    example = "\n".join(line for line in methods.__doc__.splitlines() if line.startswith("    "))
    monkeypatch.setitem(methods.METHODS, "batch", add_file("example", textwrap.dedent(example)))
    result = trainer(method="batch", batch_size=12).train()
    assert verify(result.model_folder).record["groups"] == 6
    assert "Each group's gradient is clipped" in (result.model_folder / "README.md").read_text()


def test_a_file_with_no_method_is_named(add_file):
    with pytest.raises(ImportError, match=r"methods\.helpers must define exactly one"):
        add_file("helpers", "from dpclip.methods.gcl import GroupClipping\n")
