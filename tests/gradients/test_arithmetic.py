"""Rounding is no channel between units: with one unit added, all other terms move by 1% of the sensitivity at most."""

import zlib
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.nn import functional

from dpclip import DPConfig, DPTrainer, PrototypeConfig, UserError, build_prototypes
from dpclip.gradients import parallel

C, UNITS, GROUP = 1e-3, 44, 4
CAPTIONS = ["a cat", "a dog", "red car", "blue sky"]
ONE_PLAIN_STEP = {"noise_multiplier": 0, "steps": 1, "clip_norm": C, "optimizer": "sgd", "schedule": "constant"}
EACH_ROW_A_UNIT = {"image_key": "path", "accept": ["shared-image"]}
PRECISIONS = pytest.mark.parametrize("precision", ["bf16", "fp32"])


def row(name, image, caption, label="a"):
    return {"image": {"bytes": tiny.png(image), "path": f"{name}.png"}, "caption": caption, "label": label}


def ordinary(count):
    """They share four images and four short captions, so that one rounding error would count many times."""
    images = [tiny.picture(seed).resize((40, 40)) for seed in range(4)]
    return [row(number, images[number % 4], CAPTIONS[number // 2 % 4]) for number in range(count)]


HOSTILE = row("hostile", tiny.picture(99).resize((64, 48)), "x" * 70, label="b")  # NaFlex gives it the most patches
# The longest of the short captions, whose passes it shares.
NEIGHBOUR = row("neighbour", tiny.picture(99).resize((64, 48)), "x" * 28, label="b")
LAST = row("last", tiny.picture(99).resize((64, 48)), "x" * 70, label="b")


def with_hostile(rows):
    """Three hostile units together must move the others no more than one may."""
    return [HOSTILE, NEIGHBOUR, *rows, LAST]


@pytest.fixture(scope="module")
def long_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return {name: tiny.save_model(name, folder / name, max_position_embeddings=77) for name in tiny.FAMILIES}


@pytest.fixture
def settings_for(parquet):
    """Those of one step on all of the rows, with no noise."""

    def complete(rows, settings):
        defaults = {"method": "gcl", "batch_size": len(rows), "group_size": GROUP, "caption_column": "caption"}
        public = {"negatives": parquet / "validation.parquet"} if settings.get("negatives") == "PUBLIC" else {}
        return defaults | ONE_PLAIN_STEP | EACH_ROW_A_UNIT | settings | public

    return complete


@pytest.fixture
def run(settings_for, tmp_path_factory):
    """A whole run, with its dry run. Gives its private folder."""

    def train(model, rows, **settings):
        config = DPConfig(output=tmp_path_factory.mktemp("run"), insecure_seed=0, **settings_for(rows, settings))
        return DPTrainer(model, config, Dataset.from_list(rows)).train().model_folder.parent / "private"

    return train


@pytest.fixture
def prepared(settings_for, tmp_path_factory):
    """An engine before its step, and its mechanism. It has had no dry run, so no fallback to fp32 can hide a fault."""

    def prepare(model, rows, steps_done=0, **settings):
        folder = tmp_path_factory.mktemp("engine")
        engine = tiny.engine(model, Dataset.from_list(rows), folder / "cache", **settings_for(rows, settings))
        engine.steps_done, mechanism = steps_done, engine.method.mechanism(folder / "ledger.json", 0)
        engine.prepare(mechanism, folder)
        return engine, mechanism

    return prepare


@pytest.fixture
def step_sum(prepared):
    """What a step hands to the mechanism, in units of the clip."""

    def measure(model, rows, **settings):
        (engine, mechanism), seen = prepared(model, rows, **settings), []
        mechanism.release_ = lambda sums: seen.append(tiny.flat(sums))
        engine.step(mechanism)
        return seen[0] / C

    return measure


def change_linear(monkeypatch, change):
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda *given, **named: change(linear(*given, **named)))


@pytest.fixture
def shape_shows(monkeypatch):
    """As on a GPU, each shape of a pass rounds in its own way, and a mask takes another kernel.

    Most CPUs show that for few shapes.
    """

    def by_shape(output):
        return output * (1 + torch.finfo(output.dtype).eps * (zlib.crc32(repr(output.shape).encode()) % 5))

    def by_mask(*given, attn_mask=None, attend=functional.scaled_dot_product_attention, **named):
        output = attend(*given, attn_mask=attn_mask, **named)
        return output if attn_mask is None else output * (1 + 4 * torch.finfo(output.dtype).eps)

    change_linear(monkeypatch, by_shape)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", by_mask)


def test_one_long_caption_does_not_move_a_thousand_units_that_share_four(run, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 12, "max_position_embeddings": 77}
    model, rows = tiny.save_model("clip", tmp_path / "model", **sizes), ordinary(1024)
    settings = {"method": "anchored", "tune": "head", "precision": "bf16", "negatives": "PUBLIC"}

    def head_after(rows):
        stored = load_file(run(model, rows, learning_rate=len(rows) / C, **settings) / "checkpoint.safetensors")
        return tiny.flat(tensor for _, tensor in sorted(stored.items()))

    without, alone, both = map(head_after, (rows, [HOSTILE], [HOSTILE, *rows]))
    assert without.norm() > 100 and alone.norm() == pytest.approx(1, rel=1e-3)
    assert (both - alone - without).norm() <= 0.01


CASES = [
    ("clip", {"tune": "lora"}),
    ("naflex", {"tune": "full"}),
    *(("clip", {"tune": "head", "cache": cache}) for cache in (True, False)),
    *((family, {"last_layers": 1, "cache": cache}) for family in ("clip", "naflex") for cache in (True, False)),
]


@pytest.fixture
def grouped_sum(step_sum, long_models, shape_shows, monkeypatch):
    """A hostile unit has a group to itself, which has no negative and so no gradient."""

    def sum_of(family, rows, **settings):
        def groups(sample, *_):
            others = np.array([unit for unit in sample if rows[unit]["label"] == "a"])
            own = [np.array([unit]) for unit in sample if rows[unit]["label"] == "b"]
            return [*own, *np.split(others, [3, 5, 10, 14, 17, 23, 27, 31, 33, 40])]

        monkeypatch.setattr("dpclip.privacy.plan.independent_groups", groups)
        return step_sum(long_models[family], rows, method="gcl", micro_batch_size=12, **settings)

    return sum_of


@PRECISIONS
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_a_hostile_unit_moves_no_other_group(grouped_sum, family, settings, precision):
    rows, sum_of = ordinary(UNITS), partial(grouped_sum, family, precision=precision, **settings)
    without = sum_of(rows)
    assert (sum_of(with_hostile(rows)) - without).norm() <= 0.01 * 2
    assert (sum_of([*rows[:-1], HOSTILE | {"label": "a"}]) - without).norm() > 0.1  # the measure sees a real change


@pytest.mark.parametrize("tune", ["lora", "head", "full"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_in_every_family_hostile_units_move_no_other_group(grouped_sum, family, tune):
    rows, sum_of = ordinary(UNITS), partial(grouped_sum, family, precision="bf16", tune=tune)
    assert (sum_of(with_hostile(rows)) - sum_of(rows)).norm() <= 0.01 * 2


@pytest.mark.parametrize(("family", "tune"), list(zip(tiny.FAMILIES, cycle(["lora", "head", "full"]))))
def test_no_family_falls_back_where_only_the_shape_of_a_pass_shows(run, long_models, shape_shows, caplog, family, tune):
    run(long_models[family], ordinary(8), precision="bf16", tune=tune, micro_batch_size=12)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize("settings", [{"tune": "lora"}, {"tune": "head"}, {"last_layers": 1}])
@pytest.mark.parametrize("family", ["vit-bert", "naflex"])
def test_one_padded_input_does_not_bring_a_mask_to_a_pass_that_had_none(grouped_sum, family, settings):
    """Every other caption fills the context, and every other image fills NaFlex's patches."""
    rows = [row(i, tiny.picture(i % 4).resize((64, 48)), CAPTIONS[i // 2 % 4] * 30) for i in range(UNITS)]
    padded = row("padded", tiny.picture(99).resize((40, 40)), "x" * 60, label="b")
    sum_of = partial(grouped_sum, family, precision="bf16", long_text="cut", **settings)
    assert (sum_of([padded, *rows]) - sum_of(rows)).norm() <= 0.01 * 2


@PRECISIONS
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("clip", {"tune": "head"}),
        ("clip", {"tune": "lora", "freeze": "image"}),
        ("naflex", {"tune": "lora", "freeze": "text", "last_layers": 1}),
        ("clip", {"tune": "lora", "last_layers": 1}),
        ("naflex", {"tune": "lora+head", "last_layers": 1, "steps": 2}),
        ("naflex", {"tune": "lora+head", "last_layers": 1, "steps": 2, "steps_done": 1}),
    ],
)
def test_a_hostile_unit_moves_no_other_anchored_unit(
    step_sum, long_models, shape_shows, family, settings, cache, precision
):
    settings = {"method": "anchored", "negatives": "PUBLIC", "precision": precision, "cache": cache, **settings}
    rows = ordinary(UNITS)
    without, own, both = (
        step_sum(long_models[family], some, **settings) for some in (rows, with_hostile([]), with_hostile(rows))
    )
    assert 0.999 < own.norm() <= 3.001  # each is at its clip, and two are the same
    assert (both - own - without).norm() <= 0.01


@PRECISIONS
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("family", "settings"), [("clip", {"tune": "head"}), ("naflex", {"last_layers": 1})])
def test_a_hostile_unit_moves_no_other_cosine(
    step_sum, long_models, shape_shows, monkeypatch, family, settings, cache, precision
):
    """The loss's weights rightly depend on the batch. Here they are 1, and 0 wherever the hostile unit is."""
    rows, settings = ordinary(6), {"method": "logit", "precision": precision, "cache": cache, **settings}

    def sum_of(rows):
        counted = torch.tensor([one["label"] == "a" for one in rows], dtype=torch.float64)
        monkeypatch.setattr(
            "dpclip.gradients.pairwise.BatchLoss.coefficients",
            lambda loss, block: (loss.cosines(block)[0], counted[block, None] * counted),
        )
        return step_sum(long_models[family], rows, micro_batch_size=4, **settings)

    assert (sum_of(with_hostile(rows)) - sum_of(rows)).norm() <= 0.01  # of one clip, and the sensitivity is 16.8


@PRECISIONS
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("family", "tune"), [("clip", "head"), ("naflex", "head"), ("clip", "lora")])
def test_a_hostile_unit_moves_no_other_term_of_the_sketch(
    prepared, long_models, shape_shows, family, tune, cache, precision
):
    def sums(rows):
        engine, _ = prepared(long_models[family], rows, method="anchored", tune=tune, precision=precision, cache=cache)
        return len(rows) * torch.stack([sketch.mean for sketch in engine.objective.sketches.values()]).double()

    rows = ordinary(4 * 32)
    assert (sums(with_hostile(rows)) - sums(with_hostile([])) - sums(rows)).norm(dim=1).max() <= 1e-4


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("family", ["naflex", "vit"])
def test_a_hostile_unit_leaves_another_classs_prototype_bit_for_bit(
    models, vision_models, shape_shows, tmp_path, family, cache
):
    def prototype(rows, name):
        settings = {"noise_multiplier": 0, "labels": ["a", "b"], "cache_dir": tmp_path / f"{name}.c" if cache else None}
        config = PrototypeConfig(output=tmp_path / name, variant="mean", prior=False, **EACH_ROW_A_UNIT, **settings)
        folder = build_prototypes((models | vision_models)[family], config, Dataset.from_list(rows)).model_folder
        return load_file(folder / "prototypes.safetensors")["prototypes"][0]

    rows = ordinary(UNITS)
    without = prototype(rows, "without")
    assert torch.equal(prototype([HOSTILE, *rows], "first"), without)
    assert torch.equal(prototype([*rows, HOSTILE], "last"), without)


@pytest.mark.parametrize("declared", [None, 3])
def test_a_large_batch_has_fixed_shapes_in_fp32_too(step_sum, long_models, monkeypatch, declared):
    """Small errors add up over many terms. These are made larger, to stand for far more units."""
    change_linear(monkeypatch, lambda output: output * (1 + 1e-3 * (output.numel() % 7)))
    settings = {"method": "anchored", "negatives": "PUBLIC", "tune": "lora", "freeze": "image", "precision": "fp32"}
    rows, blank = ordinary(1010), HOSTILE | {"image": {"bytes": b"broken", "path": "hostile.png"}}
    sizes = {"batch_size": declared, "declared_units": declared} if declared else {}
    sum_of = partial(step_sum, long_models["clip"], **sizes, **settings)
    assert (sum_of([blank, *rows]) - sum_of(rows)).norm() <= 0.01


def test_what_another_run_left_in_the_cache_changes_nothing(step_sum, long_models, shape_shows, tmp_path):
    settings = {"method": "anchored", "negatives": "PUBLIC", "precision": "bf16", "cache_dir": tmp_path / "cache"}
    model, rows = long_models["clip"], ordinary(UNITS)
    cold = step_sum(model, rows, **settings | {"cache_dir": None})
    step_sum(model, [HOSTILE, *rows[:3]], **settings)
    step_sum(model, rows[3:9], micro_batch_size=5, **settings)
    assert torch.equal(step_sum(model, rows, **settings), cold)


def test_a_cache_that_another_device_filled_is_not_used(step_sum, long_models, monkeypatch, tmp_path):
    settings = {"method": "anchored", "negatives": "PUBLIC", "precision": "bf16", "cache_dir": tmp_path / "cache"}
    with monkeypatch.context() as patch:
        change_linear(patch, lambda output: output * 1.01)
        step_sum(long_models["clip"], ordinary(3), **settings)
    warm, cold = (step_sum(long_models["clip"], ordinary(8), **settings | s) for s in ({}, {"cache_dir": None}))
    assert torch.equal(warm, cold)


def by_place(dtypes, size):
    """A device on which every third row of a pass comes out otherwise, whatever the shape."""

    def change(output):
        third = (torch.arange(len(output), device=output.device) % 3 == 0).view(-1, *[1] * (output.dim() - 1))
        return torch.where(third, output * (1 + size), output) if output.dtype in dtypes else output

    return change


@pytest.mark.parametrize("settings", [{"tune": "lora"}, {"method": "anchored"}, {"method": "logit", "batch_size": 4}])
def test_a_device_that_fails_the_check_in_bf16_trains_in_fp32(trainer, monkeypatch, caplog, settings):
    def weights(precision):
        plain = {"noise_multiplier": 0, "optimizer": "sgd", "learning_rate": 0.1, "insecure_seed": 0}
        folder = trainer(precision=precision, **plain, **settings).train().model_folder
        return tiny.flat(load_file(folder / "model.safetensors").values())

    exact = weights("fp32")
    assert not torch.allclose(weights("bf16"), exact, rtol=0, atol=1e-6) and "falls back" not in caplog.text
    change_linear(monkeypatch, by_place([torch.bfloat16], 2**-7))
    assert torch.allclose(weights("bf16"), exact, rtol=0, atol=1e-6) and "falls back to fp32" in caplog.text


@pytest.mark.parametrize(
    "fault",
    [
        lambda out: torch.cat([out[:-1], out[-1:] * 1.01]),
        lambda out: out * 1.01 if out.isnan().any() else out,
        lambda out: by_place([out.dtype], 2**-7)(out) if out.shape[1] == 77 else out,
    ],
    ids=["the last row", "beside an unreadable image", "long captions"],
)
@pytest.mark.parametrize("micro_batch", [4, 32])
def test_the_check_reaches_every_kind_of_pass(run, long_models, monkeypatch, caplog, fault, micro_batch):
    change_linear(monkeypatch, lambda output: fault(output) if output.dtype == torch.bfloat16 else output)
    run(long_models["clip"], ordinary(8), precision="bf16", micro_batch_size=micro_batch)
    assert "falls back to fp32" in caplog.text


@pytest.mark.parametrize(("size", "message"), [(2**-7, "another device"), (2**-11, "Even in fp32.*Nothing was spent")])
def test_a_device_that_fails_in_fp32_too_is_refused_before_any_charge(trainer, monkeypatch, tmp_path, size, message):
    change_linear(monkeypatch, by_place([torch.bfloat16], 2**-7))
    change_linear(monkeypatch, by_place([torch.float32], size))
    with pytest.raises(UserError, match=message):
        trainer(output=tmp_path / "run", precision="bf16", declared_units=None).train()
    assert not (tmp_path / "run").exists()


def test_where_a_place_in_a_pass_shows_in_fp32_a_shared_state_is_computed_alone(run, long_models, monkeypatch):
    change_linear(monkeypatch, by_place([torch.float32], 2**-22))
    rows = [row(seed, tiny.picture(seed), CAPTIONS[seed]) for seed in range(3)]
    first, second = (
        load_file(run(long_models["clip"], some, method="anchored", precision="fp32") / "sketch.safetensors")
        for some in (rows, rows[::-1])
    )
    assert all(torch.equal(first[f"{side}/mean"], second[f"{side}/mean"]) for side in ("image", "text"))


def test_the_callers_tf32_and_autocast_do_not_reach_a_step(trainer, monkeypatch):
    run, seen, matmul = trainer(method="anchored"), set(), torch.backends.cuda.matmul
    monkeypatch.setattr("dpclip.training.trainer.announce_cpu_time", lambda *_: None)
    change_linear(monkeypatch, lambda output: seen.add((output.dtype, matmul.fp32_precision)) or output)
    earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.autocast(run.accelerator.device.type, torch.bfloat16):
            run.train()
        assert seen == {(torch.float32, "ieee")} and matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = earlier


@pytest.mark.parametrize("tune", ["head", "full"])
def test_a_running_sum_of_very_many_terms_does_not_round_by_their_order(models, rows, monkeypatch, tune):
    """Every other term stands for a million."""
    engine = tiny.engine(models["clip"], rows, tune=tune, clip_norm=C)
    monkeypatch.setattr(parallel, "_MOST_TERMS_IN_FLOAT32", 4)
    terms = tiny.terms_of(engine, [2] * 8)

    def total(order):
        sizes = (2.0**20 if i % 2 else 1.0 for i in order)

        def clip_rule(norms):
            return next(sizes) * engine.method.weights(norms)

        return tiny.flat(
            parallel.clipped_sum(engine.objective, [terms[i] for i in order], clip_rule, 2, engine.world).sums
        )

    assert (total(range(8)) - total(range(7, -1, -1))).norm() <= 0.01 * C


def test_a_sum_in_float64_gives_the_same_step(step_sum, long_models, monkeypatch):
    settings = {"method": "anchored", "negatives": "PUBLIC", "precision": "fp32", "tune": "full", "freeze": "image"}
    narrow = step_sum(long_models["clip"], ordinary(8), **settings)
    monkeypatch.setattr(parallel, "_MOST_TERMS_IN_FLOAT32", 4)
    torch.testing.assert_close(step_sum(long_models["clip"], ordinary(8), **settings), narrow, rtol=0, atol=1e-5)


def test_shapes_are_fixed_where_a_low_noisy_count_could_make_the_batch_large(models):
    rows, settings = Dataset.from_list(ordinary(1200)), {"method": "anchored", "batch_size": 900, **EACH_ROW_A_UNIT}
    engines = [tiny.engine(models["clip"], rows, noise_multiplier=None, epsilon=e, **settings) for e in (16, 1)]
    assert [engine.objective.fixed_shapes for engine in engines] == [False, True]


def test_towers_run_on_deterministic_kernels_and_the_caller_gets_its_own_back(trainer, monkeypatch):
    run, seen = trainer(precision="bf16"), set()

    def mode():
        return torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory

    def note(output):
        seen.add(("forward", *mode()))
        if output.requires_grad:
            output.register_hook(lambda grad: seen.add(("backward", *mode())))
        return output

    before = mode()
    change_linear(monkeypatch, lambda output: note(output) if output.dtype == torch.bfloat16 else output)
    run.train()
    assert seen == {("forward", 2, False), ("backward", 2, False)} and mode() == before == (0, True)


@pytest.mark.parametrize("micro_batch", [5, 7])
def test_a_frozen_tower_gives_the_same_bits_at_every_place_of_an_odd_micro_batch(models, rows, tmp_path, micro_batch):
    def last_embeddings(start):
        engine = tiny.engine(models["clip"], rows, tmp_path / str(start), tune="head", micro_batch_size=micro_batch)
        [pairs] = tiny.terms_of(engine, [32])
        embeddings = engine.pairs.embed_all(pairs[start:], ["image", "text"], engine.world, "")
        return tiny.flat(side[-29:] for side in embeddings.values())

    assert torch.equal(last_embeddings(0), last_embeddings(3))
