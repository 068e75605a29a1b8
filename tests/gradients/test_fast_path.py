"""The fast path against the plain loop over transformers' own forward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from oracle import assert_same_as_reference
from tiny import flat

from dpclip.gradients import fast_path, parallel, reference
from dpclip.gradients.forms import Dense, Factored, Sparse
from dpclip.gradients.tape import Tape
from dpclip.methods.base import contrastive
from dpclip.models import towers
from dpclip.privacy.plan import clip_weights
from dpclip.training.dry_run import dry_run_step
from dpclip.utils.processes import World

TUNES = ("lora", "head", "full")


@pytest.mark.parametrize("tune", TUNES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_equals_the_reference_loop(models, rows, family, tune):
    loss = ["sigmoid", "infonce"][(tiny.FAMILIES.index(family) + TUNES.index(tune)) % 2]  # each meets both
    engine = tiny.engine(models[family], rows, tune=tune, loss=loss, views=1)
    terms = tiny.terms_of(engine, [3, 1, 9, 0, 2, 4])
    assert_same_as_reference(engine, terms, micro_batch=(32, 4))  # one pass; several, and gradient caching


@pytest.mark.parametrize("seed", range(20))
def test_equals_the_reference_loop_for_random_settings(models, rows, seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    tune = pick(*TUNES)
    settings = {
        "tune": tune,
        "views": pick(0, 2),
        "freeze": pick(None, "image") if tune == "head" else pick(None, "image", "text"),
        "last_layers": None if tune == "head" else pick(None, 1),
        "image_size": pick(None, 16, 48),
        "temperature": pick(None, 0.2),
        "loss": pick("infonce", "sigmoid"),
        "lora_rank": pick(1, 4, 16),
        "gradient_checkpointing": pick(False, True),
    }
    engine = tiny.engine(models[tiny.FAMILIES[seed % len(tiny.FAMILIES)]], rows, **settings)
    terms = tiny.terms_of(engine, [2, *random.integers(0, 7, 4)])
    assert_same_as_reference(engine, terms, micro_batch=pick(1, 3, 8, 32))


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_every_form_of_gradient_is_compared(models, rows, family):
    engine = tiny.engine(models[family], rows, tune="full", image_size=16)
    terms = tiny.terms_of(engine, [2, 1, 2, 3])
    tape, _ = fast_path.record(engine.objective, terms, 32, lambda rows: None)
    assert {type(form) for form in tape.gradients.values()} == {
        Dense,
        Factored,
        Sparse,
    }
    assert_same_as_reference(engine, terms, micro_batch=32)


@pytest.mark.parametrize(("family", "tune"), [("clip", "lora"), ("naflex", "full"), ("vit-bert", "full")])
def test_gradient_checkpointing_saves_less_and_changes_nothing(models, rows, family, tune):
    saved = {}
    for recompute in (False, True):
        engine, sizes = tiny.engine(models[family], rows, tune=tune, gradient_checkpointing=recompute), []
        terms = tiny.terms_of(engine, [3, 5])
        assert_same_as_reference(engine, terms, micro_batch=4)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()), lambda _: None):
            engine.objective.pairs.tower("text", terms[0], Tape())
        saved[recompute] = sum(sizes)
    assert saved[True] < saved[False] / 3


def test_clip_text_stops_at_the_last_end_token_and_siglip_never_does(models, rows):
    for family, lengths in (("clip", [3, 6]), ("siglip", [24, 24])):
        encoder = tiny.engine(models[family], rows, tune="head").tuning.encoder
        states = towers.lower_states(encoder, "text", 1, encoder.text_inputs(["a", "a cat"]))
        assert list(map(len, states)) == lengths


def test_clip_checkpoints_with_the_old_end_token(models, rows):
    engine = tiny.engine(models["clip"], rows)
    engine.tuning.encoder.model.text_model.eos_token_id = 2
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 4]), micro_batch=8)


@pytest.mark.parametrize("tune", TUNES)
@pytest.mark.parametrize("family", ["clip", "siglip", "naflex"])
def test_bf16_stays_near_fp32_and_within_the_clip(models, rows, family, tune):
    """On a GPU, where there is one."""
    engines = [tiny.engine(models[family], rows, tune=tune, precision=precision) for precision in ("fp32", "bf16")]
    clip_rule = partial(clip_weights, clip_norm=0.01)
    exact, rough = (
        fast_path.clipped_sum(one.objective, tiny.terms_of(one, [4, 3, 9]), clip_rule, 8) for one in engines
    )
    assert {total.dtype for total in rough.sums} == {torch.float32}
    assert 0 < (flat(rough.sums) - flat(exact.sums)).norm() < 0.2 * flat(exact.sums).norm()
    alone = fast_path.clipped_sum(engines[1].objective, tiny.terms_of(engines[1], [5]), clip_rule, 8)
    assert flat(alone.sums).norm() == pytest.approx(0.01, rel=1e-5)


def test_small_terms_share_one_pass_and_no_pass_exceeds_the_micro_batch(models, rows, monkeypatch):
    engine, passes = tiny.engine(models["siglip"], rows), []
    encode = engine.objective.encode
    monkeypatch.setattr(
        engine.objective,
        "encode",
        lambda rows, tape: passes.append((len(rows), torch.is_grad_enabled())) or encode(rows, tape),
    )
    fast_path.clipped_sum(engine.objective, tiny.terms_of(engine, [1, 4, 3]), torch.ones_like, 8)
    assert passes == [(8, True)]
    passes.clear()
    fast_path.clipped_sum(engine.objective, tiny.terms_of(engine, [19]), torch.ones_like, 8)
    assert passes == [(8, False), (3, False), (8, True), (8, True), (3, True)]


def test_a_loss_in_chunks_equals_the_whole(models, rows, monkeypatch):
    engine = tiny.engine(models["clip"], rows, tune="full", views=1)
    terms = tiny.terms_of(engine, [11, 5])
    whole = fast_path.clipped_sum(engine.objective, terms, torch.ones_like, 32)
    monkeypatch.setattr(contrastive, "MAX_LOGITS", 100)
    chunked = fast_path.clipped_sum(engine.objective, terms, torch.ones_like, 32)
    torch.testing.assert_close(flat(chunked.sums), flat(whole.sums), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_terms_whole_and_passes_within_capacity(seed):
    random = np.random.default_rng(seed)
    sizes, capacity = random.integers(0, 20, random.integers(0, 40)).tolist(), int(random.integers(1, 33))
    packs = fast_path.pack(sizes, capacity)
    assert sorted(term for members in packs for term in members) == [i for i, size in enumerate(sizes) if size]
    loads = sorted(sum(sizes[term] for term in members) for members in packs)
    assert all(len(members) == 1 or sum(sizes[term] for term in members) <= capacity for members in packs)
    assert len(loads) < 2 or loads[0] + loads[1] > capacity  # no two passes could have been one


@pytest.mark.parametrize("terms", [1, 6])
def test_in_bf16_a_gradient_is_the_same_in_either_form(terms):
    """What shares a pass decides the form, and must not change a term."""
    torch.manual_seed(0)
    weight, (inputs, grad) = torch.randn(40, 40, requires_grad=True), torch.randn(2, 6, 40).bfloat16()
    tape, total = Tape(terms), torch.zeros(40, 40)
    with torch.autocast("cpu", torch.bfloat16):
        output = tape.linear(inputs, weight)
    tape.backward([output], [grad], torch.arange(6) % terms, torch.ones(6, dtype=torch.bool))
    assert isinstance(tape.gradients[weight], Dense if terms == 1 else Factored)
    tape.gradients[weight].add_weighted(total, torch.ones(terms), any_left_out=False)
    torch.testing.assert_close(total, grad.float().T @ inputs.float())


def test_a_tensor_used_twice_has_the_norm_of_its_whole_gradient():
    torch.manual_seed(0)
    weight, inputs, grad = torch.randn(40, 40, requires_grad=True), torch.randn(3, 40), torch.randn(3, 40)
    tape = Tape(terms=2)
    output = tape.linear(tape.linear(inputs, weight).tanh(), weight)
    tape.backward([output], [grad], torch.tensor([0, 0, 1]), torch.ones(3, dtype=torch.bool))
    for term, members in enumerate([slice(0, 2), slice(2, 3)]):
        [expected] = torch.autograd.grad((inputs[members] @ weight.T).tanh() @ weight.T, weight, grad[members])
        assert tape.gradients[weight].squared_norms()[term] == pytest.approx(float(expected.square().sum()), rel=1e-4)


def test_in_bf16_a_narrow_layers_gradient_is_formed_in_float32():
    torch.manual_seed(0)
    weight, inputs, grad = torch.randn(2, 40, requires_grad=True), torch.randn(3, 50, 40), torch.randn(3, 50, 2)
    tape, inputs, grad = Tape(), inputs.bfloat16(), grad.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        output = tape.linear(inputs, weight)
    tape.backward([output], [grad], torch.zeros(3, dtype=torch.long), torch.ones(3, dtype=torch.bool))
    torch.testing.assert_close(tape.gradients[weight].values[0], (grad.float().mT @ inputs.float()).sum(0))


@pytest.mark.parametrize("seed", range(5))
def test_in_bf16_the_loss_sends_a_term_the_same_bits_beside_any_other(models, rows, seed):
    """The towers round what comes back to bf16, where the last bit of a float32 can tip it."""
    engine = tiny.engine(models["clip"], rows, precision="bf16")
    [pairs], terms = tiny.terms_of(engine, [32]), torch.tensor([0] * (29 - seed) + [1] * (3 + seed))
    with torch.no_grad():
        outputs = engine.objective.encode(pairs, Tape())
    own = slice(29 - seed, None)
    beside = fast_path.loss_gradient(engine.objective, pairs, terms, outputs).grads
    alone = fast_path.loss_gradient(engine.objective, pairs[own], terms[own], [output[own] for output in outputs]).grads
    assert all(torch.equal(alone[side], beside[side][own]) for side in (0, 1))


@pytest.mark.parametrize("family", ["clip", "naflex", "altclip"])
@pytest.mark.parametrize("settings", [{"tune": "full"}, {"last_layers": 1}, {"tune": "head", "views": 1}])
def test_passes_of_a_fixed_shape_equal_the_reference_loop(rows, tmp_path, family, settings):
    model = tiny.save_model(family, tmp_path / "model", max_position_embeddings=77)
    rows = rows.map(lambda caption, i: {"caption": caption * (1 + i % 4)}, with_indices=True, input_columns="caption")
    engine = tiny.engine(model, rows, tmp_path, micro_batch_size=8, **settings)
    engine.compute_in(bf16=False, fixed_shapes=True)
    assert_same_as_reference(engine, tiny.terms_of(engine, [2, 1, 9, 0, 2, 4]), engine.pairs_a_pass)


def test_a_lone_group_keeps_its_shapes_among_several_processes(models, rows, monkeypatch):
    engine, sizes = tiny.engine(models["siglip"], rows, precision="bf16"), []
    encode, world = engine.objective.encode, World(engine.world.device, rank=0, size=2)
    monkeypatch.setattr(engine.objective, "encode", lambda rows, tape: sizes.append(set(rows)) or encode(rows, tape))
    for name, alone in {"gather": lambda rows: rows, "sum_on_main_": lambda sums: None}.items():
        monkeypatch.setattr(world, name, alone)
    terms = tiny.terms_of(engine, [4])
    parallel.clipped_sum(engine.objective, terms, torch.ones_like, 8, world)
    assert sizes == [set(terms[0])]


class Thread(World):
    """A process's part in the collectives, played by a thread."""

    def __init__(self, device, rank, barrier, offered):
        super().__init__(device, rank=rank, size=barrier.parties)
        self._barrier, self._offered = barrier, offered

    def gather(self, rows):
        self._offered[self.rank] = rows.clone()
        self._barrier.wait()
        whole = torch.cat([self._offered[rank] for rank in range(self.size)])
        self._barrier.wait()
        return whole

    def sum_on_main_(self, tensors):
        for tensor in tensors:
            tensor.copy_(self.gather(tensor[None]).sum(0))


@pytest.mark.parametrize("sizes", [[7], [2], [0], [3, 1, 4, 2]], ids=["split", "an idle process", "empty", "whole"])
def test_several_processes_give_the_reference_loops_sum(models, rows, sizes):
    engines = [tiny.engine(models["clip"], rows, tune="head") for _ in range(3)]
    terms, clip_rule = tiny.terms_of(engines[0], sizes), partial(clip_weights, clip_norm=0.01)
    barrier, offered = threading.Barrier(len(engines), timeout=60), {}

    def work(rank):
        world = Thread(engines[rank].world.device, rank, barrier, offered)
        return parallel.clipped_sum(engines[rank].objective, terms, clip_rule, 2, world)

    with ThreadPoolExecutor(len(engines)) as pool:
        result, *_ = list(pool.map(work, range(len(engines))))
    expected = reference.clipped_sum(engines[0].objective, terms, clip_rule)
    torch.testing.assert_close(result.sums, expected.sums, rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(result.norms.sort().values, expected.norms.sort().values, rtol=1e-3, atol=1e-6)
    assert float(result.loss) == pytest.approx(float(expected.loss), rel=1e-4)


@pytest.mark.parametrize("family", ["vit-bert", "dino-roberta"])
def test_gradients_that_autograd_gives_in_one_buffer_are_not_added_twice(models, rows, family):
    """With one image a pass, those of the class token and of the first position are."""
    engine = tiny.engine(models[family], rows, tune="full")
    assert_same_as_reference(engine, tiny.terms_of(engine, [3, 2]), micro_batch=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is for CPUs")
@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_a_cpu_gives_a_large_model_few_terms_a_pass_unless_shapes_are_fixed(models, rows, monkeypatch, fixed_shapes):
    monkeypatch.setattr(fast_path, "_MANY_WEIGHTS", 1)
    engine = tiny.engine(models["siglip"], rows, tune="full")
    engine.compute_in(bf16=False, fixed_shapes=fixed_shapes)
    terms = tiny.terms_of(engine, [2, 1, 4, 1, 3, 0, 2, 1, 2, 1])
    found = list(fast_path.terms_by_pass(terms, 32, engine.objective))
    expected = [[0, 1, 2, 3, 4, 6, 7, 8, 9]] if fixed_shapes else [[0, 2, 4], [6, 8], [1, 3, 7, 9]]
    assert list(map(sorted, found)) == expected
    dry_run_step(engine, engine.config)  # its terms must still share a pass
    assert_same_as_reference(engine, terms, micro_batch=32)
