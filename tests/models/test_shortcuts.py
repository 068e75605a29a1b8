"""Each short cut of a tower's pass is taken where it can be, and gives what the plain pass does."""

from collections import Counter

import pytest
import tiny
import torch
import transformers
from oracle import assert_same_as_reference
from peft import LoraConfig, get_peft_model
from torch.nn import functional

from dpclip.gradients import fast_path, linear
from dpclip.gradients.tape import Tape

ATTENTION = "vision_model.encoder.layers.0.self_attn"


@pytest.fixture
def products(monkeypatch):
    """Counts matrix products by the shapes of their weights."""
    seen, plain = Counter(), functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, w, *rest: seen.update([tuple(w.shape)]) or plain(x, w, *rest))
    return seen


@pytest.mark.parametrize("tune", ["lora", "full", "head"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_takes_them(models, rows, family, tune):
    """A fault in one would otherwise only make runs slower, and the comparisons with the plain loop would miss it."""
    assert set(tiny.engine(models[family], rows, tune=tune).tuning.shortcuts) == {"image", "text"}


@pytest.mark.parametrize(("family", "joined"), [("siglip", 2), ("clip", 1)])  # CLIP's last block has one query
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}])
def test_adapters_are_merged_and_projections_joined(models, rows, products, family, joined, settings):
    engine = tiny.engine(models[family], rows, lora_rank=4, **settings)
    [pairs] = tiny.terms_of(engine, [3])
    products.clear()
    engine.objective.pairs.tower("image", pairs, Tape())
    assert products[96, 32] == joined and not products[4, 32]
    products.clear()
    engine.objective.pairs.tower("image", pairs, None)
    assert not products[96, 32] and products[4, 32] == 8


def test_a_step_merges_once_and_the_next_merges_anew(models, rows, tmp_path, monkeypatch):
    engine = tiny.engine(models["clip"], rows, batch_size=24, group_size=2, micro_batch_size=4, steps=2)
    engine.prepare(mechanism := engine.method.mechanism(tmp_path / "ledger.json", 0), tmp_path)
    merged, build = Counter(), linear.JoinedLinear.__init__

    def counting(joined, layers, dtype):
        merged.update([layers[0].weight])
        build(joined, layers, dtype)

    monkeypatch.setattr(linear.JoinedLinear, "__init__", counting)
    for step in (1, 2):
        assert engine.step(mechanism).pairs > 8 and set(merged.values()) == {step}
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 32},
        {"target_modules": ["q_proj", "k_proj", "fc2"], "rank_pattern": {"k_proj": 3}, "use_rslora": True},
        {"target_modules": ["q_proj", "k_proj"], "bias": "all"},
        {"target_modules": ["q_proj", "fc1"], "use_dora": True},
        {"target_modules": ["v_proj"], "lora_bias": True},
    ],
    ids=["some projections", "ranks that differ", "biases", "DoRA", "a bias of its own"],
)
def test_a_users_adapter_equals_the_plain_loop(models, rows, options):
    model = get_peft_model(transformers.AutoModel.from_pretrained(models["clip"]), LoraConfig(r=2, **options))
    engine = tiny.engine(model, rows)
    assert len(engine.tuning.shortcuts) == 2
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 1, 6]), micro_batch=(16, 4))


@pytest.mark.parametrize(
    ("kind", "hook", "is_shortened"),
    [
        ("forward", lambda module, inputs, output: None, True),
        ("forward", lambda module, inputs, output: output.mul_(2), False),
        ("forward_pre", lambda module, inputs: inputs[0].tanh(), False),
    ],
    ids=["watching", "after", "before"],
)
def test_a_hook_under_an_adapter_runs_and_sees_no_adapter_if_that_matters(models, rows, kind, hook, is_shortened):
    model, calls = transformers.AutoModel.from_pretrained(models["clip"]), []
    register = getattr(model.get_submodule(f"{ATTENTION}.v_proj"), f"register_{kind}_hook")
    register(lambda *given: calls.append(1) or hook(*given))
    engine = tiny.engine(model, rows)
    terms = tiny.terms_of(engine, [3, 2])
    calls.clear()
    fast_path.clipped_sum(engine.objective, terms, torch.ones_like, 8)
    assert calls == [1] and ("image" in engine.tuning.shortcuts) == is_shortened
    assert_same_as_reference(engine, terms, micro_batch=8)


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_on_one_of_the_joined_projections_changes_that_one_alone(models, rows, kind):
    model = transformers.AutoModel.from_pretrained(models["clip"])
    hooks = {"forward": lambda _, __, output: output.mul_(2), "forward_pre": lambda _, inputs: inputs[0].tanh()}
    getattr(model.get_submodule(f"{ATTENTION}.k_proj"), f"register_{kind}_hook")(hooks[kind])
    engine = tiny.engine(model, rows, tune="full")
    assert "image" in engine.tuning.shortcuts
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_clips_mlps_skip_padding_unless_shapes_are_fixed(models, rows, monkeypatch, fixed_shapes):
    engine, tokens = tiny.engine(models["clip"], rows), []
    engine.compute_in(bf16=False, fixed_shapes=fixed_shapes)
    plain = functional.linear
    monkeypatch.setattr(
        functional, "linear", lambda x, w, b: tokens.append((len(w), x[..., 0].numel())) or plain(x, w, b)
    )
    [pairs] = tiny.terms_of(engine, [2])
    pairs = [pair._replace(caption=caption) for pair, caption in zip(pairs, ["a", "a long one"], strict=True)]
    engine.objective.pairs.tower("text", pairs, Tape())
    assert [count for width, count in tokens if width == 48] == [2 * 24 if fixed_shapes else 3 + 10, 2]
    monkeypatch.undo()
    assert_same_as_reference(engine, [pairs], micro_batch=8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is for CPUs")
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_products_as_convolutions_equal_the_plain_loop(models, rows, products, monkeypatch, tune):
    monkeypatch.setattr(linear, "convolutions_are_faster", lambda: True)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 0)
    engine = tiny.engine(models["clip"], rows, tune=tune)
    terms = tiny.terms_of(engine, [3, 1, 6])
    products.clear()
    engine.objective.pairs.tower("image", terms[2], Tape())
    assert not products[96, 32] and len(engine.tuning.shortcuts) == 2
    assert_same_as_reference(engine, terms, micro_batch=16)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_hook_inside_clips_mlp_sees_each_caption_as_a_row(models, rows, is_late):
    """It may act on a row as a whole, and only on some, which no trial would show."""
    model, shapes = transformers.AutoModel.from_pretrained(models["clip"]), []
    engine = is_late and tiny.engine(model, rows)
    layer = model.get_submodule("text_model.encoder.layers.0.mlp.activation_fn")
    layer.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    engine = engine or tiny.engine(model, rows)
    engine.objective.pairs.tower("text", tiny.terms_of(engine, [5])[0], Tape())
    assert shapes[-1][0] == 5 and "text" in engine.tuning.shortcuts


def test_a_hook_inside_an_adapter_runs(models, rows):
    lora, calls = LoraConfig(r=2, target_modules=["q_proj", "v_proj"]), []
    model = get_peft_model(transformers.AutoModel.from_pretrained(models["clip"]), lora)
    layer = model.get_base_model().get_submodule(f"{ATTENTION}.v_proj.lora_B.default")
    layer.register_forward_hook(lambda *_: calls.append(1))
    engine = tiny.engine(model, rows)
    calls.clear()
    engine.objective.pairs.tower("image", tiny.terms_of(engine, [2])[0], Tape())
    assert calls == [1]
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)
