"""Anchored negatives: each unit's gradient is autograd's, moves the sum by at most C, and teaches something."""

import json
import math
from functools import partial

import pytest
import tiny
import torch
from oracle import assert_same_as_reference
from safetensors.torch import load_file
from tiny import flat

from dpclip import UserError
from dpclip.gradients import bank_cosines, fast_path
from dpclip.gradients.forms import TermRows
from dpclip.privacy.plan import clip_weights
from dpclip.release.verify import verify

C = 1e-3  # far below every norm, so that the bound is at its tightest
CLIP = partial(clip_weights, clip_norm=C)
CLASSES = {
    "negatives": "classes",
    "label_column": "colour",
    "labels": list(tiny.COLOURS),
    "templates": ("a {}", "so {}"),
}
TUNINGS = [
    ("siglip", {}),
    ("clip", {}),
    ("clip", {"freeze": "text", "loss": "sigmoid"}),
    ("siglip", {"precondition": False, "negatives": "PUBLIC"}),
    ("clip", CLASSES),
    ("siglip", {"tune": "lora", "freeze": "text", **CLASSES}),
    ("naflex", {"tune": "lora", "freeze": "image", "negatives": "PUBLIC"}),
    ("clip", {"tune": "full", "freeze": "text"}),
    ("siglip", {"tune": "lora+head", "last_layers": 1}),
    ("clip", {"tune": "lora", "negatives": "PUBLIC"}),
    ("clip", {"tune": "lora+head", **CLASSES}),
    ("siglip", {"tune": "full", "loss": "sigmoid"}),
    ("clip", {"bank_size": 3, **CLASSES}),
]


@pytest.fixture
def ready(models, rows, parquet, tmp_path):
    """An engine within a step, and its mechanism."""

    def build(family="siglip", negatives=None, **settings):
        negatives = str(parquet / "validation.parquet") if negatives == "PUBLIC" else negatives
        settings = {"method": "anchored", "negatives": negatives, "bank_size": 9, "steps": 2} | settings
        engine = tiny.engine(models[family], rows, **settings)
        mechanism = engine.method.mechanism(tmp_path / "ledger.json", 0)
        engine.prepare(mechanism, tmp_path)
        engine.objective.begin_step(engine.world)
        return engine, mechanism

    return build


@pytest.mark.parametrize(("family", "settings"), TUNINGS)
def test_each_units_norm_and_the_sum_equal_autograds(ready, family, settings):
    engine, _ = ready(family, **settings)
    assert_same_as_reference(engine, tiny.terms_of(engine, [1] * 6), 8)
    assert_same_as_reference(engine, tiny.terms_of(engine, [1, 3, 0, 2, 7]), 5)  # people, one of them in two passes


def test_the_gradient_flows_through_class_prompts_as_the_loss_itself_does(ready):
    """Against a change in the loss, since the reference loop shares the way that the bank is mapped."""
    engine, _ = ready("clip", precondition=False, **CLASSES)
    objective, terms = engine.objective, tiny.terms_of(engine, [1])
    result = fast_path.clipped_sum(objective, terms, partial(clip_weights, clip_norm=math.inf), 8)
    losses = []
    for step in (0.002, -0.004):
        for parameter, gradient in zip(objective.parameters, result.sums, strict=True):
            parameter.data += step * gradient / result.norms[0]
        outputs = objective.encode(terms[0], None)
        losses.append(sum(objective.losses(outputs, terms[0], torch.tensor([0]))).item())
    assert (losses[0] - losses[1]) / 0.004 == pytest.approx(float(result.norms[0]), rel=0.01)


@pytest.mark.parametrize(("family", "settings"), [TUNINGS[i] for i in (0, 1, 5, 7, 8, 9, 12)])
def test_a_unit_moves_a_step_by_at_most_the_clip_and_changes_no_other_unit(ready, monkeypatch, family, settings):
    engine, mechanism = ready(family, clip_norm=C, **settings)
    factors = {30: 1e4, 29: 1e30, 28: math.nan, 27: 0.0}
    tiny.scale_pixels(monkeypatch, engine, factors)
    terms = tiny.terms_of(engine, [1, 1, 2, 1])
    without, moves = fast_path.clipped_sum(engine.objective, terms, mechanism.weights, 16), []
    for units in ([31], [0], [30], [29], [28], [27], [28, 26, 25], [24] * 20):
        own = [pair for unit in units for pair in engine.units.draw_pairs(unit)]
        result = fast_path.clipped_sum(engine.objective, [*terms, own], mechanism.weights, 16)
        torch.testing.assert_close(result.norms[:4], without.norms, rtol=1e-4, atol=0)
        moves.append(float((flat(result.sums) - flat(without.sums)).norm()))
    assert mechanism.statement()["sensitivity"] == C
    assert all(move <= C * (1 + 1e-3) for move in moves) and max(moves) > 0.999 * C


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1e30])
def test_a_wild_gradient_leaves_the_other_units_unchanged(ready, monkeypatch, factor):
    engine, _ = ready("clip")
    terms, encode = tiny.terms_of(engine, [1, 1, 2]), engine.objective.encode
    others = fast_path.clipped_sum(engine.objective, terms[1:], CLIP, 16)

    def wild_for_unit_zero(pairs, tape):
        outputs, is_wild = encode(pairs, tape), torch.tensor([[pair.unit == 0] for pair in pairs])
        outputs[0].register_hook(lambda grad: torch.where(is_wild.to(grad.device), grad * factor, grad))
        return outputs

    monkeypatch.setattr(engine.objective, "encode", wild_for_unit_zero)
    result = fast_path.clipped_sum(engine.objective, terms, CLIP, 16)
    own_share = C if result.norms[0].isfinite() else 0
    assert (flat(result.sums) - flat(others.sums)).norm() == pytest.approx(own_share, abs=1e-3 * C)


@pytest.mark.parametrize("seed", range(12))
def test_own_and_bank_parts_that_cancel_cannot_hide_from_the_clip(seed):
    inputs, outputs = torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(seed))
    size = 2.0 ** (10 + 3 * seed)
    own_outputs = outputs * torch.tensor([[size], [1.0]])
    basis = bank_cosines.BankProducts(outputs[:1], inputs[:1])
    rows, total = TermRows([1], torch.device("cpu")), torch.zeros(32, 32)
    form = bank_cosines.Combined(inputs[None], own_outputs[None], torch.tensor([[-size]]), basis, rows)
    form.add_weighted(total, CLIP(form.squared_norms().sqrt()), any_left_out=False)
    assert 0 < total.norm() <= C * (1 + 1e-5)


def test_the_bank_has_every_class_and_a_pairs_own_class_is_no_negative(models, rows, tmp_path):
    engine = tiny.engine(models["siglip"], rows.select([0, 4]), method="anchored", **CLASSES)  # both are red
    engine.prepare(engine.method.mechanism(tmp_path / "ledger.json", 0), tmp_path)
    engine.objective.begin_step(engine.world)
    [term] = tiny.terms_of(engine, [1])
    cosines, *scalars = engine.objective.encode(term, None)
    [loss] = engine.objective.losses([cosines, *scalars], term, torch.tensor([0]))
    assert cosines.shape == (1, 1 + 4 * 2)
    logits = scalars[0].exp()[0] * cosines[0, [0, *range(3, 9)]]
    assert loss.item() == pytest.approx(-logits.log_softmax(0)[0].item(), rel=1e-5)


@pytest.mark.parametrize("cells", [["red|blue", "green"], [["red", "blue"], ["green"]]])
def test_none_of_a_rows_labels_is_among_its_class_negatives(models, rows, tmp_path, cells):
    settings = CLASSES | {"label_column": "found", "labels": ["red", "green", "blue"], "precondition": False}
    engine = tiny.engine(
        models["siglip"], rows.select([0, 1]).add_column("found", cells), method="anchored", **settings
    )
    engine.prepare(None, tmp_path)
    engine.objective.begin_step(engine.world)
    for unit, negatives in enumerate([[3, 4], [1, 2, 5, 6]]):  # after its own prompt come two of each class
        for pair in engine.units.all_pairs(unit):
            cosines, *scalars = engine.objective.encode([pair], None)
            [loss] = engine.objective.losses([cosines, *scalars], [pair], torch.tensor([0]))
            logits = scalars[0].exp()[0] * cosines[0, [0, *negatives]]
            assert loss.item() == pytest.approx(-logits.log_softmax(0)[0].item(), rel=1e-5)


@pytest.mark.parametrize(("bank_size", "templates", "size"), [(3, 2, 3), (None, 260, 1024)])
def test_a_step_meets_a_bounded_draw_of_the_prompts_whatever_the_data(
    models, rows, tmp_path_factory, bank_size, templates, size
):
    settings = CLASSES | {"templates": [f"{number} {{}}" for number in range(templates)], "bank_size": bank_size}
    draws = []
    for units in ([0, 4], [1, 2, 3]):
        engine = tiny.engine(models["clip"], rows.select(units), method="anchored", precondition=False, **settings)
        engine.prepare(None, tmp_path_factory.mktemp("run"))
        bank = engine.objective._bank
        draws.append([bank.draw(engine.world) for _ in range(30)])
    every, seen = bank._all.embeddings["text"], set()
    for drawn, beside_other_data in zip(*draws, strict=True):
        prompts = drawn.embeddings["text"]
        assert torch.equal(prompts, beside_other_data.embeddings["text"])
        places = torch.cdist(prompts.double(), every.double()).argmin(1).tolist()
        assert len(set(places)) == size and [bank._all.meanings[place] for place in places] == drawn.meanings
        seen.update(places)
    assert len(seen) == 4 * templates and len(bank.synthetic().meanings) == size


@pytest.mark.parametrize("precondition", [None, True])
def test_constant_sgd_moves_by_the_release_alone_unless_asked(trainer, precondition):
    settings = {"optimizer": "sgd", "schedule": "constant", "learning_rate": 2.0, "precondition": precondition}
    run = trainer(method="anchored", steps=1, noise_multiplier=0.01, **settings)
    engine, seen = run._engine, {}
    update, weight = engine._update, engine.tuning.head_maps["text"]
    engine._update = lambda sums: (seen.update(start=weight.clone(), sum=sums[0].clone()), update(sums))
    run.train()
    assert torch.allclose(weight, -2.0 * seen["sum"]) != bool(precondition)
    assert not seen["start"].any()  # a start without the mean image's direction costs zero-shot accuracy


@pytest.mark.parametrize(("settings", "sketches"), [({}, 4), ({"tune": "lora", "freeze": "text"}, 2), (CLASSES, 2)])
def test_a_run_learns_and_its_release_verifies(trainer, settings, sketches):
    settings = {"label_column": "colour", "learning_rate": 0.03, "noise_multiplier": 0.6} | settings
    run = trainer(
        train=tiny.dataset(96), held_out=tiny.dataset(16, 100), method="anchored", batch_size=96, steps=8, **settings
    )
    result = run.train()
    assert result.tuned["acc1"] >= max(0.7, result.base["acc1"] + 0.2)
    assert [event["kind"] for event in result.privacy["events"]] == ["gaussian"] * sketches + ["poisson_gaussian"]
    assert run.evaluate() == result.tuned  # of the merged model
    verify(str(result.model_folder))


def test_a_resumed_run_reloads_its_sketch_and_keeps_its_weights(trainer, stop):
    folder = stop(2, method="anchored", steps=3)
    sketch, saved = folder / "private/sketch.safetensors", load_file(folder / "private/checkpoint.safetensors")
    stored, resume = sketch.read_bytes(), partial(trainer, output=folder, method="anchored", steps=3, resume=True)
    sketch.write_bytes(stored[:100])
    (folder / "private/sketch.spare.safetensors").unlink()
    with pytest.raises(UserError, match="Cannot read the sketch"):
        resume().train()
    sketch.write_bytes(stored)
    run, seen = resume(), []
    run._engine._update = lambda *_: seen.append(run._engine.tuning.head_maps["text"].clone())
    result = run.train()
    assert torch.equal(seen[0], saved["weight/head_map.text"]) and sketch.read_bytes() == stored
    assert [event.get("steps") for event in result.privacy["events"]] == [None] * 4 + [3]


def test_public_negatives_cost_nothing_are_not_named_and_may_not_change(trainer, stop, tmp_path):
    source, settings = tmp_path / "secret-name.parquet", {"method": "anchored", "steps": 3}
    tiny.dataset(6, 100).to_parquet(source)
    folder = stop(2, negatives=source, **settings)
    tiny.dataset(6, 200).to_parquet(other := tmp_path / "other.parquet")
    for negatives in (other, "sketch"):
        with pytest.raises(UserError, match="contents of --negatives"):
            trainer(output=folder, resume=True, negatives=negatives, **settings)
    result = trainer(output=folder, resume=True, negatives=source, **settings).train()
    stated = json.loads((result.model_folder / "privacy.json").read_text())
    assert stated["negatives"] == "public" and len(stated["events"]) == 1
    assert "served as negatives" in (result.model_folder / "README.md").read_text()
    assert not any(b"secret-name" in file.read_bytes() for file in result.model_folder.rglob("*.*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"negatives": "train.parquet"}, "32 of its rows have an image of the private data"),
        ({"negatives": "missing.csv"}, "takes sketch, classes"),
        ({"negatives": "classes"}, "--label-column"),
        ({"tune": "lora", **CLASSES}, "negatives for images only"),
        ({"tune": "lora", "freeze": "image", **CLASSES}, "negatives for images only"),
        ({"views": 1}, "Drop --views"),
        ({"method": "gcl", "negatives": "sketch"}, "is for --method anchored"),
    ],
)
def test_what_cannot_be_anchored_is_refused(trainer, parquet, monkeypatch, settings, message):
    monkeypatch.chdir(parquet)
    with pytest.raises(UserError, match=message):
        trainer(**{"method": "anchored"} | settings)


def test_public_negatives_share_no_image_and_no_person_with_the_private_data(trainer, rows):
    def build(public):
        path = trainer().args.output + ".parquet"
        public.to_parquet(path)
        private = rows.add_column("patient", range(32))
        return trainer(train=private, unit_column="patient", method="anchored", negatives=path)

    build(tiny.dataset(100, start=32))
    with pytest.raises(UserError, match="but 1 of its rows have an image of the private data"):
        build(tiny.dataset(100, start=31))
    with pytest.raises(UserError, match="but 1 of its rows have a key of the private data"):
        build(tiny.dataset(2, start=100).add_column("patient", [31, 32]))


def test_giving_up_on_a_second_sketch_and_restoring_the_first_loses_no_step(trainer, stop, monkeypatch):
    settings = {"method": "anchored", "steps": 8, "noise_multiplier": 4.0}
    sketch = (folder := stop(2, **settings)) / "private/sketch.safetensors"
    kept = sketch.rename(folder / "kept")
    (folder / "private/sketch.spare.safetensors").unlink()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dpclip.encoding.pairs.PairEncoder.embed_all", lambda *_: 1 / 0)
        trainer(output=folder, resume=True, **settings).train()
    kept.rename(sketch)
    assert trainer(output=folder, resume=True, **settings).train().steps_lost == 1
