"""What a config accepts, what it makes of it, and how it refuses the rest."""

import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from dpclip import DPConfig, UserError
from dpclip.config.base import option
from dpclip.config.compare import CompareConfig


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("epsilon", 8, 8.0),
        ("epsilon", np.float32(0.5), 0.5),
        ("epsilon", np.int8(2), 2.0),
        ("epsilon", Fraction(1, 4), 0.25),
        ("steps", np.int64(3), 3),
        ("insecure_seed", 2**70, 2**70),
        ("views", 0, 0),
        ("method", np.str_("batch"), "batch"),
        ("data", Path("a"), "a"),
        ("data", "caf\udce9", "caf\udce9"),  # a file name that is not UTF-8
        ("labels", Path("names.txt"), "names.txt"),
        ("labels", ["cat", "007"], ("cat", "007")),
        ("methods", "gcl", ("gcl",)),
        ("epsilons", np.int64(3), (3.0,)),
        ("epsilons", [1, np.float64(2)], (1.0, 2.0)),
    ],
)
def test_a_value_becomes_the_settings_own_type(name, given, kept):
    assert repr(getattr(CompareConfig(**{name: given}), name)) == repr(kept)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("epsilon", "8", "--epsilon must be a number, but is '8'."),
        ("epsilon", np.True_, "--epsilon must be a number, but is True."),
        ("epsilon", float("nan"), "--epsilon must be a finite number, but is nan."),
        ("epsilon", 0, "--epsilon must be above 0, but is 0."),
        ("steps", 2.0, "--steps must be a whole number, but is 2.0."),
        ("steps", True, "--steps must be a whole number, but is True."),
        ("steps", 0, "--steps must be at least 1, but is 0."),
        ("momentum", 1, "--momentum must be below 1, but is 1."),
        ("resume", 1, "--resume must be true or false, but is 1."),
        ("clip_norm", None, "--clip-norm must be a number, but is None."),
        ("freeze", "both", "--freeze must be one of 'image' or 'text', but is 'both'."),
        ("data", "", "--data is empty. Give it a value, or leave it out."),
        ("data", b"a", "--data must be text, but is b'a'."),
        ("labels", ["a", 1], "--labels must be text, but is ('a', 1)."),
        ("labels", {"a"}, "--labels must be text, but is {'a'}."),  # it has no order
        ("epsilons", [1, -2], "--epsilons must be above 0, but is -2."),
    ],
)
def test_a_refusal_names_the_flag_and_what_it_takes(name, given, message):
    with pytest.raises(UserError) as refusal:
        CompareConfig(**{name: given})
    assert str(refusal.value) == message


def test_a_config_is_a_frozen_dataclass_that_can_be_extended():
    @dataclass(frozen=True, kw_only=True)
    class Recipe(DPConfig):
        folds: int = option("parts of the data", 5, least=2)
        notes: Path = Path("notes")

    recipe = replace(Recipe(epsilon=1), folds=np.int64(3))
    assert asdict(recipe) == asdict(DPConfig(epsilon=1)) | {"folds": 3, "notes": Path("notes")}
    assert pickle.loads(pickle.dumps(DPConfig(epsilon=1))) in {DPConfig(epsilon=1)}
    with pytest.raises(UserError, match="--folds must be at least 2"):
        replace(recipe, folds=1)
    with pytest.raises(FrozenInstanceError):
        recipe.epsilon = 2
