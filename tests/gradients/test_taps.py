"""The user's own model is what runs: its hooks, its attention kernel, and layers that dpclip has no rule for."""

from functools import partial

import pytest
import tiny
import torch
import transformers
from oracle import assert_same_as_reference
from safetensors.torch import load_file
from torch import nn

from dpclip import DPConfig, DPTrainer, PrototypeConfig, UserError, build_prototypes
from dpclip.gradients import taps
from dpclip.gradients.tape import Tape

LAYER = "vision_model.encoder.layers.1"
HOOKS = {
    "after a layer": (f"{LAYER}.mlp", "forward", lambda module, inputs, output: output.tanh()),
    "in place, after a tapped layer": (f"{LAYER}.self_attn.v_proj", "forward", lambda _, __, output: output.mul_(-2)),
    "before a tapped layer": (f"{LAYER}.mlp.fc2", "forward_pre", lambda module, inputs: inputs[0].square()),
    "in the cached layers": ("text_model.encoder.layers.0", "forward", lambda module, inputs, output: output.flip(-1)),
    "in place, after the embeddings": ("vision_model.embeddings", "forward", lambda _, __, output: output.mul_(0.3)),
    "in the pooling head": ("vision_model.head.mlp", "forward", lambda module, inputs, output: 3 * output),
    "across the last layer's tokens": (
        "text_model.encoder.layers.1.mlp",
        "forward",
        lambda module, inputs, output: output - output.mean(1, keepdim=True),
    ),
}
SETTINGS = [{"tune": "lora"}, {"tune": "head"}, {"tune": "full", "gradient_checkpointing": True}, {"last_layers": 1}]


@pytest.fixture
def hooked(models):
    def load(name=None, kind=None, hook=None):
        model = transformers.AutoModel.from_pretrained(models["siglip"])
        if name:
            getattr(model.get_submodule(name), f"register_{kind}_hook")(hook)
        return model

    return load


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_is_part_of_what_is_differentiated(hooked, rows, tmp_path, hook, settings):
    with_it, without = (tiny.engine(model, rows, tmp_path, **settings) for model in (hooked(*HOOKS[hook]), hooked()))
    terms = tiny.terms_of(with_it, [3, 1, 5])
    without.objective.prefetch(terms, 4)  # fills the cache's folder, which they share
    assert_same_as_reference(with_it, terms, micro_batch=4)
    first, second = (tiny.flat(engine.objective.encode(terms[0], None)[:2]) for engine in (with_it, without))
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize("tune", ["lora", "head", "full"])
def test_a_hook_changes_what_a_run_learns_and_dpclip_leaves_none_of_its_own(hooked, rows, tmp_path, tune):
    def weights(name, model):
        config = DPConfig(output=tmp_path / name, tune=tune, noise_multiplier=0, steps=2, insecure_seed=0)
        return tiny.flat(load_file(DPTrainer(model, config, rows).train().model_folder / "model.safetensors").values())

    model, plain = hooked(*HOOKS["after a layer"]), weights("plain", hooked())
    assert torch.equal(weights("again", hooked()), plain) and not torch.equal(weights("hooked", model), plain)
    assert sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()) == 1
    assert not any("forward" in vars(module) for module in model.modules())


def remembering(module, inputs, output):
    module.seen += output.detach().mean()


def keeping_the_last(module, inputs, output):
    module.seen.copy_(output.detach()[0].mean())


@pytest.mark.parametrize("settings", [{"tune": "lora"}, {"tune": "full"}, {"tune": "lora", "freeze": "image"}])
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda module, inputs, output: output - 0.5 * output.mean(0), "hook.* mixes"),
        (lambda module, inputs, output: nn.functional.dropout(output, 0.5), "random numbers"),
        (remembering, "stores what it sees"),
        (keeping_the_last, "stores what it sees"),
    ],
    ids=["mixing", "random", "remembering", "keeping the last"],
)
def test_a_hook_that_would_break_the_guarantee_is_refused_before_any_charge(
    hooked, rows, tmp_path, hook, message, settings
):
    model = hooked(f"{LAYER}.mlp", "forward", hook)
    model.get_submodule(f"{LAYER}.mlp").register_buffer("seen", torch.zeros(()))
    with pytest.raises(UserError, match=message):
        DPTrainer(model, DPConfig(output=tmp_path / "run", epsilon=8, cache=False, **settings), rows).train()
    assert not (tmp_path / "run").exists()


def test_what_a_hook_stores_of_real_data_alone_is_not_exported_and_the_run_is_not_lost(hooked, rows, tmp_path):
    class Arming(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **details):
            model.get_submodule(f"{LAYER}.mlp").register_forward_hook(keeping_the_last)

    def run(**details):
        (model := hooked()).get_submodule(f"{LAYER}.mlp").register_buffer("seen", torch.zeros(()))
        return DPTrainer(model, DPConfig(output=tmp_path, epsilon=8, steps=2, resume=True), rows, **details).train()

    with pytest.raises(UserError, match=r"mlp\.seen' changed.*--resume"):
        run(callbacks=[Arming])
    assert not (tmp_path / "model").exists()
    assert run().steps_lost == 0 and not load_file(tmp_path / "model/model.safetensors")[f"{LAYER}.mlp.seen"]


def test_prototypes_export_nothing_that_a_hook_stored(hooked, tmp_path):
    model = hooked(f"{LAYER}.mlp", "forward", keeping_the_last)
    model.get_submodule(f"{LAYER}.mlp").register_buffer("seen", torch.zeros(()))
    data = tiny.dataset(6).select_columns("image").add_column("label", ["a", "b"] * 3)
    with pytest.raises(UserError, match="stores what it sees"):
        build_prototypes(model, PrototypeConfig(output=tmp_path / "run", epsilon=1, labels=["a", "b"]), data)
    assert not (tmp_path / "run").exists()


def test_a_hook_that_comes_after_the_trainer_runs_and_leaves_the_cache_true(hooked, rows, tmp_path):
    def weights(name, late=None, **settings):
        config = DPConfig(output=tmp_path / name, tune="head", noise_multiplier=0, steps=2, insecure_seed=0, **settings)
        trainer = DPTrainer(hooked(), config, rows)
        if late:
            trainer.model.get_submodule(f"{LAYER}.mlp").register_forward_hook(late)
        return tiny.flat(load_file(trainer.train().model_folder / "model.safetensors").values())

    plain, late = weights("plain"), weights("late", HOOKS["after a layer"][2], cache_dir=tmp_path / "cache")
    assert not torch.equal(late, plain) and torch.equal(weights("next", cache_dir=tmp_path / "cache"), plain)


@pytest.mark.parametrize(
    ("family", "hook", "skipping"),
    [
        ("clip", None, {"text", "vision"}),
        ("siglip", None, {"text"}),
        ("siglip", "across the last layer's tokens", set()),
    ],
)
@pytest.mark.parametrize("tune", ["lora", "head"])
def test_the_last_block_skips_only_tokens_that_nothing_reads(models, hooked, rows, family, hook, skipping, tune):
    engine, tokens = tiny.engine(hooked(*HOOKS[hook]) if hook else models[family], rows, tune=tune), {}
    for side in ("text", "vision"):
        layer = engine.tuning.encoder.model.get_submodule(f"{side}_model.encoder.layers.1.mlp.fc1")
        layer.register_forward_pre_hook(lambda _, inputs, side=side: tokens.update({side: inputs[0].shape[1]}))
    [pairs] = tiny.terms_of(engine, [4])
    pairs[0] = pairs[0]._replace(caption=f"a {engine.tuning.encoder.processor.tokenizer.eos_token} red dog")
    engine.objective.encode(pairs, Tape())
    assert {side for side, count in tokens.items() if count == 1} == skipping
    assert_same_as_reference(engine, [pairs], micro_batch=4)


def test_a_weight_that_is_also_read_past_its_tap_is_refused_by_name(hooked, rows):
    model = hooked("text_model.head", "forward", lambda module, inputs, output: output + module.bias)
    with pytest.raises(UserError, match=r"gradient of 'text_model\.head\.bias' cannot"):
        tiny.engine(model, rows, tune="full")


def test_a_wrong_rule_is_caught_on_the_users_own_model(models, rows, monkeypatch):
    monkeypatch.setitem(taps.RULES, nn.LayerNorm, (partial(doubled, taps._layer_norm), lambda layer: True))
    with pytest.raises(UserError, match="layer_norm1"):
        tiny.engine(models["clip"], rows, tune="full")


def doubled(rule, tape, layer, grad, inputs):
    rule(tape, layer, 2 * grad, inputs)


@pytest.mark.parametrize("family", ["siglip", "align"])
def test_with_no_rules_the_slow_path_alone_is_right(models, rows, monkeypatch, family):
    monkeypatch.setattr(taps, "RULES", {})
    engine = tiny.engine(models[family], rows, tune="full", views=1)
    assert not engine.tuning.taps.by_rule
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 0, 6, 1]), micro_batch=4)


def test_only_what_no_rule_covers_takes_the_slow_path(models, rows):
    tuning = tiny.engine(models["siglip"], rows, tune="full").tuning
    slow = {tensor for tensors in tuning.taps.replayed.values() for tensor in tensors}
    names = [name for name, tensor in tuning.trained.items() if tensor in slow]
    assert len(names) == 7 and all("position" in name or "vision_model.head" in name for name in names)


def test_a_subclass_of_a_layer_is_not_taken_for_it(hooked, rows):
    class Squared(nn.Linear):
        def forward(self, inputs):
            return nn.functional.linear(inputs, self.weight.square(), self.bias)

    model = hooked()
    model.get_submodule(f"{LAYER}.mlp").fc1 = Squared(32, 48)
    engine = tiny.engine(model, rows, tune="full")
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)


@pytest.mark.parametrize("family", ["clip", "vit-bert"])
def test_the_users_attention_kernel_runs(models, rows, monkeypatch, family):
    model = transformers.AutoModel.from_pretrained(models[family], attn_implementation="eager")
    monkeypatch.delattr(nn.functional, "scaled_dot_product_attention")
    engine = tiny.engine(model, rows)
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)


def test_a_token_that_pads_gets_no_gradient_even_in_a_caption(models, rows):
    rows = rows.map(lambda caption: {"caption": f"{caption} [PAD] a"}, input_columns="caption", keep_in_memory=True)
    engine = tiny.engine(models["vit-bert"], rows, tune="full")
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)


def test_batch_norms_and_unused_tensors_never_train(models, rows):
    engine = tiny.engine(models["align"], rows, tune="full")
    model, before = engine.tuning.encoder.model, tiny.flat(engine.tuning.encoder.model.buffers())
    assert "temperature" in engine.tuning.trained
    assert not any(word in name for name in engine.tuning.trained for word in ("pooler", "_bn", "batchnorm", "_norm"))
    model.train()
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=8)
    assert torch.equal(tiny.flat(model.buffers()), before)


def test_a_tower_that_is_no_plain_stack_is_not_cached_in_part(models, rows, tmp_path):
    assert tiny.engine(models["align"], rows, tmp_path, last_layers=1).tuning.frozen_depth == {"image": 0, "text": 1}


def test_a_late_hook_that_mixes_rows_of_a_cached_tower_links_no_units(hooked, rows, tmp_path):
    """It leaves a lone row as it is, so a trial of one row cannot show it."""
    engine = tiny.engine(hooked(), rows, tmp_path, tune="head")
    layer = engine.tuning.encoder.model.get_submodule(f"{LAYER}.mlp")
    layer.register_forward_hook(lambda module, inputs, output: output + 0.5 * (output.mean(0) - output))
    engine.prepare(engine.method.mechanism(tmp_path / "ledger.json", 0), tmp_path)
    [pairs] = tiny.terms_of(engine, [6])
    together = engine.pairs.embed_all(pairs, ["image"], engine.world, "")["image"]
    torch.testing.assert_close(together[:1], engine.pairs.tower("image", pairs[:1], None))
