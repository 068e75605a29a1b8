"""`peft_config`, and a `PeftModel` as the model."""

import json
import shutil

import pytest
import tiny
import torch
from oracle import assert_same_as_reference
from peft import AdaLoraConfig, AutoPeftModel, IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, TrainerCallback

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.models import adapters, calibration
from dpclip.models.loading import load_encoder
from dpclip.models.synthetic import WORDS, synthetic_inputs
from dpclip.training.engine import Engine
from dpclip.utils.launch import start_accelerator

OPTIONS = [
    {"target_modules": ["fc1", "v_proj"], "r": 3, "lora_alpha": 9, "use_rslora": True},
    {"target_modules": "all-linear", "task_type": "FEATURE_EXTRACTION", "lora_dropout": 0.3},
    {"target_modules": ["q_proj"], "use_dora": True},
    {"target_modules": ["fc2"], "bias": "all", "init_lora_weights": "gaussian"},
    {"target_modules": ["k_proj"], "modules_to_save": ["final_layer_norm"], "lora_bias": True},
    {"target_modules": ["token_embedding", "patch_embedding"], "r": 2},
    {"target_modules": ["v_proj"], "layers_to_transform": [1], "init_lora_weights": "pissa"},
    {"target_modules": r"text_model\.head"},
]


@pytest.fixture
def build(models, rows, tmp_path):
    def trainer(model=None, peft_config=None, callbacks=(), name="run", **settings):
        settings = {"noise_multiplier": 0.5, "steps": 3, "learning_rate": 0.02, "declared_units": 32} | settings
        config = DPConfig(output=tmp_path / name, **settings)
        return DPTrainer(model or models["siglip"], config, rows, peft_config=peft_config, callbacks=callbacks)

    return trainer


@pytest.fixture
def embed(models, rows):
    processor = AutoProcessor.from_pretrained(models["siglip"])
    inputs = processor(
        images=rows[:3]["image"], text=["a", "b c", "d"], padding="max_length", max_length=24, return_tensors="pt"
    )

    @torch.no_grad()
    def both(model):
        output = model.eval()(**inputs.to(model.device))
        return torch.cat([output.image_embeds, output.text_embeds]).cpu()

    return both


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **details):
        if state.global_step == 2:
            raise ZeroDivisionError


@pytest.mark.parametrize("options", OPTIONS)
def test_each_covered_option_equals_the_reference_loop(models, rows, tmp_path, options):
    config, lora = DPConfig(method="gcl", noise_multiplier=1, precision="fp32"), adapters.checked(LoraConfig(**options))
    engine = Engine(tiny.load(models["siglip"]), tiny.records(rows), config, start_accelerator(), tmp_path, lora)
    with engine.tuning.nonzero_weights():
        assert_same_as_reference(engine, tiny.terms_of(engine, [3, 1, 6]), micro_batch=4)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_export_and_its_adapter_give_the_trained_models_embeddings(build, embed, models, options):
    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, model, **details):
            self.embeddings = embed(model)

    folder = build(peft_config=LoraConfig(**options), callbacks=[watch := Watch()]).train().model_folder
    base = AutoModel.from_pretrained(models["siglip"])
    assert (embed(base) - watch.embeddings).abs().max() > 1e-3
    for model in (AutoModel.from_pretrained(folder), PeftModel.from_pretrained(base, folder / "adapter")):
        torch.testing.assert_close(embed(model), watch.embeddings, rtol=0, atol=1e-4)


def test_only_the_chosen_modules_move_and_the_config_is_left_alone(build, models):
    config = LoraConfig(target_modules=["fc1"])
    result = build(peft_config=config, freeze="image", last_layers=1).train()
    tuned = load_file(result.model_folder / "model.safetensors")
    base = load_file(models["siglip"] / "model.safetensors")
    refitted = {"logit_scale", "logit_bias"} if "calibration" in result.privacy else set()
    moved = {name for name in base if not base[name].equal(tuned[name])}
    assert moved == {"text_model.encoder.layers.1.mlp.fc1.weight", *refitted}
    assert config == LoraConfig(target_modules=["fc1"])


def test_a_part_that_the_model_never_calls_gets_no_noise(build, caplog):
    folder = build(peft_config=LoraConfig(target_modules=["out_proj"])).train().model_folder
    stored = load_file(folder / "adapter/adapter_model.safetensors")
    unmoved = [name for name, tensor in stored.items() if not tensor.any()]
    assert unmoved == ["base_model.model.vision_model.head.attention.out_proj.lora_B.weight"]
    assert "never calls 'vision_model.head.attention.out_proj" in caplog.text


@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        *((LoraConfig(init_lora_weights=name), {}, f"init_lora_weights={name}") for name in ("eva", "corda")),
        (LoraConfig(init_lora_weights="pissa_niter_4"), {}, "pissa_niter_4"),
        (LoraConfig(layer_replication=[(0, 2)]), {}, "layer_replication"),
        (LoraConfig(trainable_token_indices=[1]), {}, "trainable_token_indices"),
        (AdaLoraConfig(total_step=3), {}, "AdaLoraConfig"),
        (IA3Config(), {}, "IA3Config"),
        ({"r": 4}, {}, "must be a peft.LoraConfig"),
        (LoraConfig(), {}, "target_modules"),
        (LoraConfig(target_modules=["fc1"], use_dora=True, bias="all"), {}, "use_dora together with bias"),
        (LoraConfig(target_modules=["attention"]), {}, "MultiheadAttention.*exclude_modules"),
        (LoraConfig(target_modules=["query"]), {}, "target_modules"),
        (LoraConfig(target_modules=["out_proj"], init_lora_weights=False), {}, r"never calls.*exclude_modules"),
        (LoraConfig(target_modules=r"text_model\.head"), {"freeze": "text"}, "Nothing in the adapter would train"),
        (LoraConfig(target_modules=["fc1"]), {"tune": "full"}, "needs tune='lora'"),
        (LoraConfig(target_modules=["fc1"]), {"lora_rank": 4}, "Drop lora_rank"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(build, tmp_path, config, settings, named):
    with pytest.raises(UserError, match=named):
        build(peft_config=config, **settings)
    assert not (tmp_path / "run").exists()


def adapted(models, **options):
    return get_peft_model(AutoModel.from_pretrained(models["siglip"]), LoraConfig(target_modules=["v_proj"], **options))


def test_a_peft_model_trains_in_place_keeps_its_adapter_and_carries_its_ledger(build, embed, models):
    model = adapted(models)
    run = build(model)
    first = run.train()
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)
    assert not any("lora" in name for name in run.model.state_dict()) and any("lora" in n for n in model.state_dict())
    torch.testing.assert_close(embed(AutoModel.from_pretrained(first.model_folder)), embed(model), rtol=0, atol=1e-4)
    assert build(model, name="second").train().epsilon > first.epsilon


def test_a_peft_model_that_a_crash_left_half_trained_gives_no_guarantee(build, models):
    with pytest.raises(ZeroDivisionError):
        build(model := adapted(models), callbacks=[Crash]).train()
    assert build(model, name="second").train().epsilon is None


def test_what_is_wrong_with_a_peft_model_is_named(build, models):
    two, with_scale, frozen, reading = (adapted(models) for _ in range(4))
    two.add_adapter("other", LoraConfig(target_modules=["fc1"]))
    with_scale.logit_scale.requires_grad_()
    frozen.requires_grad_(False)
    reading.peft_config["default"].init_lora_weights = "eva"
    for model, named in [(two, "one adapter"), (with_scale, "logit_scale"), (frozen, "is_trainable"), (reading, "eva")]:
        with pytest.raises(UserError, match=named):
            build(model)
    with pytest.raises(UserError, match="Drop peft_config"):
        build(adapted(models), LoraConfig(target_modules=["fc1"]))


@pytest.mark.parametrize(("settings", "is_marked"), [({"tune": "head"}, False), ({}, False), (None, True)])
def test_an_adapter_that_dpclip_trained_cannot_leave_its_ledger_behind(build, models, tmp_path, settings, is_marked):
    run = build(peft_config=LoraConfig(target_modules=["fc1"])) if settings is None else build(**settings)
    folder = shutil.copytree(run.train().model_folder / "adapter", tmp_path / "adapter")
    if not is_marked:  # as dpclip 0.1 wrote it
        stored = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(stored | {"peft_version": "0.18.0"}))
    model = PeftModel.from_pretrained(AutoModel.from_pretrained(models["siglip"]), folder, is_trainable=True)
    with pytest.raises(UserError, match="no ledger"):
        build(model, name="second")


def test_nor_can_one_that_its_owner_saved(build, models, tmp_path):
    build(model := adapted(models)).train()
    model.save_pretrained(tmp_path / "own")
    loaded = PeftModel.from_pretrained(AutoModel.from_pretrained(models["siglip"]), tmp_path / "own", is_trainable=True)
    with pytest.raises(UserError, match="no ledger"):
        build(loaded, name="second")


def test_a_tower_that_one_run_froze_trains_in_the_next(build, models):
    build(model := adapted(models), freeze="text").train()
    build(model, name="second").train()
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


def test_frozen_parts_of_two_adapters_do_not_share_a_cache(models, rows, tmp_path):
    """They differ only in tokens that no made-up caption has."""
    for shift in (0.0, 1.0):
        model = adapted(models, modules_to_save=["token_embedding"])
        encoder = load_encoder(model)
        table = model.text_model.embeddings.token_embedding.modules_to_save["default"].weight.data
        unseen = torch.ones(len(table), dtype=torch.bool)
        for words in WORDS:
            unseen[synthetic_inputs(encoder, "text", 40, words)["input_ids"]] = False
        table[unseen] += shift * torch.randn(table.shape)[unseen]
        engine = tiny.engine(model, rows, cache_dir=tmp_path, freeze="text")
        assert_same_as_reference(engine, tiny.terms_of(engine, [3, 4]), micro_batch=8)


def test_a_resumed_run_scores_with_the_frozen_random_half_of_its_checkpoint(models, rows, tmp_path, monkeypatch):
    def run(**settings):
        lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        config = DPConfig(
            output=tmp_path / "run", epsilon=8, steps=3, freeze="text", cache_dir=tmp_path / "c", resume=True
        )
        return DPTrainer(models["siglip"], config, rows, tiny.dataset(30, 100), peft_config=lora, **settings)

    with monkeypatch.context() as earlier_dpclip, pytest.raises(ZeroDivisionError):
        earlier_dpclip.setattr("dpclip.models.tuning.Tuning.require_idle_start", lambda *_: None)
        run(callbacks=[Crash]).train()
    trainer = run()
    assert trainer.train().tuned == trainer.evaluate()


def test_peft_loads_the_adapter_by_its_base_models_name(build, embed, models):
    folder = build().train().model_folder
    stored = json.loads((path := folder / "adapter/adapter_config.json").read_text())
    path.write_text(json.dumps(stored | {"base_model_name_or_path": str(models["siglip"])}))
    expected = embed(AutoModel.from_pretrained(folder))
    torch.testing.assert_close(embed(AutoPeftModel.from_pretrained(folder / "adapter")), expected, rtol=0, atol=1e-4)


def test_a_run_with_a_frozen_random_half_exports_and_resumes_with_that_half(build, models, tmp_path, cli):
    def half_frozen(**options):
        model = adapted(models, **options)
        for name, tensor in model.named_parameters():
            tensor.requires_grad_("lora_B" in name)
        return model

    with pytest.raises(ZeroDivisionError):
        build(first := half_frozen(), callbacks=[Crash()]).train()
    assert cli("export", tmp_path / "run", "--model", models["siglip"], "--output", tmp_path / "early")[0] == 0
    with pytest.raises(UserError, match=r"differ: the adapter \(peft_config\)"):
        build(half_frozen(lora_alpha=3), resume=True)
    build(second := half_frozen(), resume=True).train()
    assert all(second.get_parameter(name).equal(tensor) for name, tensor in first.named_parameters() if "_A" in name)
    early = tiny.flat(tensor for _, tensor in sorted(load_file(tmp_path / "early/model.safetensors").items()))
    calibration.apply(model := first.merge_and_unload(), json.loads((tmp_path / "early/privacy.json").read_text()))
    merged = tiny.flat(tensor for _, tensor in sorted(model.state_dict().items()))
    torch.testing.assert_close(early, merged)
