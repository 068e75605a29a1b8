import torch

from dpclip.utils.tensor_files import not_finite


def test_only_a_nan_or_an_infinity_is_not_finite():
    values = {"overflows": [3e38, 3e38], "empty": [], "whole": [1, 2], "nan": [1, torch.nan]}
    values |= {"both": [torch.inf, -torch.inf], "low": [1, -torch.inf]}
    assert not_finite((name, torch.tensor(own)) for name, own in values.items()) == ["nan", "both", "low"]
