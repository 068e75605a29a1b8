"""`dpclip plan`: the disk that it forecasts, and extreme flags."""

import json

import pytest
from releases import refusal

EMBEDDING, IMAGE_STATE = 4 * 768, 4 * 768 * 196


@pytest.mark.parametrize(
    ("limit", "cache", "skipped"),
    [
        (50, 3 * EMBEDDING + IMAGE_STATE, 0),
        (0.5, 3 * EMBEDDING, IMAGE_STATE),
        (0.004, EMBEDDING, 2 * EMBEDDING + IMAGE_STATE),
    ],
)
def test_the_forecast_keeps_every_store_within_the_caches_limit(cli, limit, cache, skipped):
    flags = ["--method", "anchored", "--tune", "lora+head", "--last-layers", 2, "--cache-limit", limit]
    status, out, err = cli("plan", "--units", 1000, "--noise-multiplier", 2, *flags, "--json")
    assert status == 0, err
    found = json.loads(out)["bytes"]
    assert (found["cache"], found["cache_skipped"]) == (1000 * cache, 1000 * skipped)


@pytest.mark.parametrize(
    "flags",
    [
        ("--epsilon", 1e308),
        ("--noise-multiplier", 1e-300),
        ("--noise-multiplier", 1e200),
        ("--noise-multiplier", 1, "--clip-norm", 1e308, "--json"),
        ("--epsilon", 3, "--steps", 10**400),
        ("--epsilon", 3, "--declared-units", 10**400),
        ("--noise-multiplier", 1, "--images", 10**400),
        ("--epsilon", 3, "--method", "auto", "--adapter-steps", 10**30),
    ],
)
def test_plan_explains_extreme_flags(cli, flags):
    assert "too large or too small" in refusal(cli("plan", "--units", 50_000, *flags))
