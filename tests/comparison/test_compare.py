"""The comparison, the default rate and the advice."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny

from dpclip import DPConfig, UserError
from dpclip.comparison import CompareConfig, compare, sweep
from dpclip.comparison.sweep import image_scores
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.scorer import Scorer
from dpclip.evaluation.tasks import EvalSet
from dpclip.methods import METHODS
from dpclip.training.optimizer import default_learning_rate


@pytest.fixture
def settings(models, parquet, tmp_path):
    places = {"model": models["siglip"], "data": parquet, "output": tmp_path / "sweep"}
    return places | {"tune": "head", "steps": 2, "epsilons": 3, "seeds": 1, "methods": ("gcl", "nonprivate")}


def test_the_recipe_sweeps_warns_and_adds_the_baseline_of_public_data(settings, tmp_path, monkeypatch, capsys):
    tiny.dataset(8, 200).to_parquet(public := tmp_path / "public.parquet")
    (yaml := tmp_path / "sweep.yaml").write_text("epsilons: [3]\nrate-factors: 2\nunits: 20\nsteps: 2\n")
    flags = [part for name in ("model", "data", "output") for part in (f"--{name}", settings[name])]
    flags += ["--config", yaml, "--negatives", public, "--seeds", 2, "--views", 1, "--json"]
    monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, flags)])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(__file__).parents[2] / "recipes/compare.py"), run_name="__main__")
    out, errors = capsys.readouterr()
    private = {"anchored", "anchored, public negatives", "gcl", "batch"}
    rows = [*((label, 3) for label in private), ("nonprivate", None), ("public data alone", None)]
    found = [(run["label"], run["epsilon"], run["seed"]) for run in json.loads(out)["runs"]]
    assert len(found) == 12 and set(found) == {(*row, seed) for row in rows for seed in (0, 1)}
    folder = settings["output"] / "private"
    assert "spends privacy" in errors and "gcl, rate × 2" in (folder / "comparison.md").read_text()
    assert (folder / "comparison.png").read_bytes().startswith(b"\x89PNG") and folder.stat().st_mode & 0o77 == 0
    assert not list(folder.glob("cache-*")) and [path.name for path in settings["output"].iterdir()] == ["private"]


def test_a_sweep_resumes_and_refuses_other_settings(settings, monkeypatch):
    first, ran, run = compare(CompareConfig(**settings)), [], sweep.Sweep._run
    monkeypatch.setattr(sweep.Sweep, "_run", lambda *given: ran.append(given[1].name["seed"]) or run(*given))
    assert compare(CompareConfig(**settings | {"seeds": 2})).runs[:2] == first.runs and ran == [1, 1]
    for change, named in (({"steps": 3}, "--steps"), ({"eval_limit": 5}, "evaluation data")):
        with pytest.raises(UserError, match=named):
            compare(CompareConfig(**settings | change))


@pytest.mark.parametrize("tuning", [{"tune": "head"}, {"tune": "lora", "last_layers": 1}])
def test_a_trial_scores_what_train_does_with_its_seed(settings, trainer, parquet, tuning):
    tuning = {"learning_rate": 0.2, "steps": 2, "batch_size": 32, **tuning}
    result = compare(CompareConfig(**settings | tuning | {"methods": ("nonprivate", "gcl")}))
    alone = trainer(train=parquet, noise_multiplier=None, epsilon=3, insecure_seed=0, **tuning).train()
    for got, scores in ((result.base, alone.base), (result.runs[1]["score"], alone.tuned)):
        assert got == pytest.approx((scores["image_retrieval_recall@1"] + scores["text_retrieval_recall@1"]) / 2)
    assert result.runs[1]["paired_error"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 3}, "--epsilons"),
        ({"methods": ("sgd",)}, "one of"),
        ({"epsilons": (1, 0)}, "above 0"),
        ({"units": 99}, "has 32"),
    ],
)
def test_a_sweep_refuses_bad_settings(settings, change, message):
    with pytest.raises(UserError, match=message):
        compare(CompareConfig(**settings | change))


def test_scores_through_the_cache_equal_those_of_transformers_with_several_captions(models, rows, tmp_path):
    broken = {"image": {"bytes": b"broken", "path": None}, "filename": "x", "cocoid": 9, "caption": "a"}
    data = EvalSet(
        tiny.records(tiny.Dataset.from_list([broken, *tiny.coco_rows(range(7)).data.to_pylist()[2:]])), ["retrieval"]
    )
    engine = tiny.engine(models["clip"], rows, last_layers=1, cache_dir=tmp_path)
    plain = data.embed(Embedder(engine.tuning, engine.world, 4))
    for _ in ("cold", "warm"):
        cached = Scorer(engine.tuning, data, engine.config, engine.world).embeddings()
        assert cached.readable.tolist() == plain.readable.tolist() == [False] + [True] * 7
        assert tiny.flat([cached.images - plain.images, cached.texts - plain.texts]).abs().max() < 1e-5
    scores = data.score(plain)
    expected = (scores["image_retrieval_recall@1"] + scores["text_retrieval_recall@1"]) / 2
    assert float(image_scores(data, plain).mean()) == pytest.approx(expected) and list(tmp_path.rglob("*.sqlite"))


@pytest.mark.parametrize("method", ["anchored", "gcl", "batch"])
def test_the_default_rate_falls_with_the_signal_and_ignores_the_clip(method):
    def rate(units, noise, **settings):
        config = DPConfig(method=method, tune="head", noise_multiplier=noise, **settings)
        return default_learning_rate(METHODS[method](config, units), 768**2, of_head=True)

    assert rate(1000, 20) == pytest.approx(rate(1000, 10) / 2) and rate(1000, 10) == pytest.approx(
        rate(1000, 10, clip_norm=7)
    )
    assert rate(1000, 10) <= rate(2000, 10) <= rate(2000, 1e-6) == rate(2000, 1e-7)


@pytest.mark.parametrize("name", ["cache-killed", "scratch-killed"])
def test_a_killed_sweeps_copies_of_the_data_are_removed(settings, name):
    private = settings["output"] / "private"
    (private / name).mkdir(parents=True)
    compare(CompareConfig(**settings))
    assert [path.name for path in private.iterdir() if path.is_dir()] == ["cache"]
