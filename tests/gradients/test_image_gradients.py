"""Image-only steps: the fast path against plain autograd, the sensitivity, and the views."""

import math
from functools import partial

import pytest
import tiny
import tiny_vision
import torch
from oracle import assert_same_as_reference, brute_force_logit_sum, logit_sum
from PIL import Image
from tiny import flat
from torch.nn.functional import cross_entropy, normalize

from dpclip import DPConfig
from dpclip.data.units import PAIRED_VIEW_DRAWS, ViewUnits, paired_views
from dpclip.encoding.pixels import ViewDecoder
from dpclip.gradients import fast_path
from dpclip.gradients.forms import Dense, Factored
from dpclip.gradients.tape import Tape
from dpclip.privacy.plan import clip_weights

C = 1e-3  # far below every norm, so that the bound is at its tightest
HOSTILE_PIXELS = {31: 1.0, 30: 1e4, 29: 1e18, 28: 1e30, 27: math.inf, 26: math.nan, 25: 0.0}
WHOLE = (1.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5)  # the draws that leave an image as it is


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_equals_the_reference_loop(vision_models, rows, family, tune):
    engine = tiny.engine(vision_models[family], rows, tune=tune, views=1)
    terms = tiny.terms_of(engine, [3, 1, 6, 0, 2])
    assert_same_as_reference(engine, terms, micro_batch=(32, 4))  # one pass; several, and gradient caching


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"tune": "full", "image_size": 16, "loss": "sigmoid", "gradient_checkpointing": True}),
        ("vit", {"tune": "full", "last_layers": 1}),
        ("dinov2", {"tune": "full", "image_size": 48, "temperature": 0.5}),
        ("dinov2", {"tune": "lora", "last_layers": 1, "workers": 1}),
        ("resnet", {"tune": "lora", "last_layers": 2, "gradient_checkpointing": True}),
        ("bottleneck", {"tune": "full", "last_layers": 1, "image_size": 21}),
    ],
)
def test_equals_the_reference_loop_for_other_settings(vision_models, rows, family, settings):
    engine = tiny.engine(vision_models[family], rows, **settings)
    assert_same_as_reference(engine, tiny.terms_of(engine, [2, 5, 3]), micro_batch=4)
    engine.feed.close()


def test_both_forms_of_a_convolutions_gradient_are_compared(rows):
    engine = tiny.engine("small-resnet", rows, tune="full", image_size=16)
    terms = tiny.terms_of(engine, [2, 2, 3, 2])
    tape, _ = fast_path.record(engine.objective, terms, 32, lambda rows: None)
    wide_kernels = {type(form) for weight, form in tape.gradients.items() if weight.dim() == 4 and weight.shape[3] > 1}
    assert wide_kernels == {Dense, Factored}
    assert_same_as_reference(engine, terms, micro_batch=32)


@pytest.mark.parametrize("change", [{"padding_mode": "reflect"}, {"dilation": (2, 2)}])
def test_a_convolution_that_no_rule_covers_takes_the_slow_path(vision_models, rows, change):
    model = tiny.load(vision_models["resnet"]).model
    vars(convolution := model.embedder.embedder.convolution).update(change)
    engine = tiny.engine(model, rows, tune="full")
    assert list(engine.tuning.taps.replayed) == [convolution]
    assert_same_as_reference(engine, tiny.terms_of(engine, [2, 3]), micro_batch=8)


def test_the_loss_pairs_the_two_views_of_each_image(vision_models, rows):
    engine = tiny.engine(vision_models["vit"], rows, tune="full", temperature=0.3)
    (term,) = tiny.terms_of(engine, [5])
    pixels = engine.feed.take(tuple(term))["pixel_values"]
    embedded = engine.tuning.encoder.model(pixels).last_hidden_state[:, 0] @ engine.tuning.projector.T
    logits, own = normalize(embedded[0::2]) @ normalize(embedded[1::2]).T / 0.3, torch.arange(5)
    result = fast_path.clipped_sum(engine.objective, [term], torch.ones_like, 8)
    torch.testing.assert_close(result.loss, (cross_entropy(logits, own) + cross_entropy(logits.T, own)).detach() / 2)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("resnet", {"tune": "full", "spread_out": 0.5}), ("bottleneck", {"tune": "lora"}), ("dinov2", {"tune": "full"})],
)
def test_logit_equals_brute_force(vision_models, rows, family, settings):
    """Both sides of a cosine go through the same weights, and are clipped together."""
    engine = tiny.engine(vision_models[family], rows, method="logit", **settings)
    (batch,) = tiny.terms_of(engine, [4])
    expected, clip_rule, own_norms, _ = brute_force_logit_sum(engine, batch)
    result = logit_sum(engine, batch, clip_rule, micro_batch=3)
    assert (flat(result.sums) - expected).norm() < 1e-3 * expected.norm()
    torch.testing.assert_close(result.norms, own_norms, rtol=1e-3, atol=0)


@pytest.fixture
def hostile_engine(vision_models, rows, monkeypatch):
    """The last units have their views multiplied by `HOSTILE_PIXELS`. The model is left in training mode."""
    decode = ViewDecoder.__getitem__

    def hostile_pixels(decoder, pairs):
        factors = torch.tensor([HOSTILE_PIXELS.get(pair.unit, 1.0) for pair in pairs for _ in pair.views])
        decoded = decode(decoder, pairs)
        return decoded | {"pixel_values": decoded["pixel_values"] * factors.view(-1, 1, 1, 1)}

    def build(family, **settings):
        monkeypatch.setattr(ViewDecoder, "__getitem__", hostile_pixels)
        engine = tiny.engine(vision_models[family], rows, clip_norm=C, **settings)
        engine.tuning.encoder.model.train()
        return engine

    return build


@pytest.mark.parametrize(("family", "tune"), [("resnet", "full"), ("bottleneck", "lora"), ("vit", "full")])
@pytest.mark.parametrize(("method", "sizes"), [("gcl", [3, 2, 0, 4]), ("batch", [6]), ("logit", [3])])
def test_a_unit_moves_a_step_by_at_most_the_sensitivity(hostile_engine, tmp_path, family, tune, method, sizes):
    engine = hostile_engine(family, tune=tune, method=method)
    mechanism, terms = engine.method.mechanism(tmp_path / "ledger.json", 0), tiny.terms_of(engine, sizes)

    def step(terms):
        arguments = (terms, mechanism.weights, 32 if method == "gcl" else 4, engine.world)
        return flat(engine.objective.clipped_sum(*arguments, lambda share: None).sums)

    without, moves = step(terms), []
    for unit in HOSTILE_PIXELS:
        grown = [term + engine.units.draw_pairs(unit) * (i == unit % len(terms)) for i, term in enumerate(terms)]
        moves.append(float((step(grown) - without).norm()))
    assert all(move <= mechanism.statement()["sensitivity"] * (1 + 1e-4) for move in moves)  # a NaN fails too
    assert max(moves) > 0.3 * C


@pytest.mark.parametrize("family", ["resnet", "dinov2"])
def test_a_unit_leaves_the_other_terms_of_its_pass_unchanged(hostile_engine, family):
    engine, clip_rule = hostile_engine(family, tune="full", views=1), partial(clip_weights, clip_norm=C)
    joined, *others = tiny.terms_of(engine, [2, 3, 4])
    alone = fast_path.clipped_sum(engine.objective, others, clip_rule, 32)
    for unit in HOSTILE_PIXELS:
        result = fast_path.clipped_sum(
            engine.objective, [joined + engine.units.draw_pairs(unit), *others], clip_rule, 32
        )
        torch.testing.assert_close(result.norms[1:], alone.norms, rtol=1e-4, atol=0)
        assert (flat(result.sums) - flat(alone.sums)).norm() <= C * (1 + 1e-4)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_an_unreadable_image_is_dropped_and_its_group_goes_on(vision_models, family):
    broken = {"image": {"bytes": b"broken", "path": None}}
    rows = tiny.Dataset.from_list([*tiny.dataset(4).select_columns("image").data.to_pylist(), broken])
    engine = tiny.engine(vision_models[family], rows, tune="full")
    (term,) = tiny.terms_of(engine, [5])
    whole, readable = (fast_path.clipped_sum(engine.objective, [some], torch.ones_like, 8) for some in (term, term[:4]))
    assert whole.dropped_rows == 1 and engine.feed.unreadable_rows == {4}
    assert (flat(whole.sums) - flat(readable.sums)).norm() < 1e-4 * flat(readable.sums).norm()


@pytest.mark.parametrize("family", ["resnet", "dinov2"])
def test_bf16_stays_near_fp32_and_is_clipped_in_fp32(vision_models, rows, family):
    engines = [tiny.engine(vision_models[family], rows, tune="full", precision=name) for name in ("fp32", "bf16")]
    exact, rough = (one.objective.encode(tiny.terms_of(one, [4])[0], Tape())[0] for one in engines)
    assert 0 < (exact - rough).norm() < 0.05 * exact.norm()
    clip_rule = partial(clip_weights, clip_norm=C)
    result = fast_path.clipped_sum(engines[1].objective, tiny.terms_of(engines[1], [5]), clip_rule, 8)
    assert flat(result.sums).norm() == pytest.approx(C, rel=1e-5)


def test_views_are_secret_and_never_repeat(rows):
    def drawn(**settings):
        torch.manual_seed(0)
        units = ViewUnits(tiny.records(rows), DPConfig(views=1, **settings))
        return [view for unit in (0, 0, 1) for pair in units.draw_pairs(unit) for view in pair.views]

    assert len({*drawn(), *drawn()}) == 18
    assert drawn(insecure_seed=1) == drawn(insecure_seed=1)


def test_a_unit_brings_each_of_its_images_once_at_most():
    rows = tiny.coco_rows(range(4))  # three rows an image
    rows = rows.remove_columns("cocoid").add_column("person", ["a"] * 9 + ["b"] * 3)
    for most, counts in ((1, [1, 1]), (2, [2, 1]), (9, [3, 1])):
        config = {"unit_column": "person", "pairs_per_unit": most}
        units = ViewUnits(tiny.records(rows, **config), DPConfig(**config))
        images = [[pair.row // 3 for pair in units.draw_pairs(unit)] for unit in range(len(units))]
        assert [len(set(own)) for own in images] == list(map(len, images)) == counts and images[1] == [3]


def test_a_view_depends_on_its_own_image_and_draws_alone():
    draws = torch.rand(4, 2, PAIRED_VIEW_DRAWS, generator=torch.Generator().manual_seed(0)).tolist()
    sources = list(zip([tiny.picture(0), None, Image.new("RGB", (1, 1), "red"), tiny.picture(1)], draws, strict=True))
    together = paired_views(sources, (12, 8))
    alone = torch.cat([paired_views([(image, [view])], (12, 8)) for image, views in sources for view in views])
    torch.testing.assert_close(together, alone, equal_nan=True)
    assert together.shape == (8, 3, 8, 12) and together.isnan().all((1, 2, 3)).tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert (together[0] - together[1]).abs().mean() > 10


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet"])
def test_views_are_scaled_as_the_processor_scales(vision_models, family):
    encoder, image = tiny.load(vision_models[family]), Image.new("RGB", (30, 20), (200, 90, 10))
    rows = tiny.Dataset.from_list([{"image": {"bytes": tiny.png(image), "path": None}}])
    (pair,) = ViewUnits(records := tiny.records(rows), DPConfig()).draw_pairs(0)
    decoder = ViewDecoder(records, encoder.processor, encoder.input_size)
    for _ in range(2):  # from the data, then from memory
        torch.testing.assert_close(decoder.inputs(pair._replace(views=(WHOLE,))), encoder.image_inputs([image]))
