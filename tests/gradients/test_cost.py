"""What a pass asks of the host and of memory does not follow its number of terms."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import launching
import pytest
import simulated_device
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dpclip.gradients import fast_path, tape
from dpclip.gradients.forms import Dense

aten = torch.ops.aten
ROWS = 32
# A few terms, and many. Neither has terms of one size, which take fewer calls.
FEW, MANY = [12, 11, 5, 4], [3, *[2] * 5, *[1] * 19]
CASES = [
    ("siglip", {"tune": "lora"}),
    ("siglip", {"tune": "full"}),
    ("clip", {"tune": "full", "precision": "bf16"}),
    ("clip", {"tune": "head"}),
    ("vit-bert", {"tune": "full"}),
    pytest.param(
        "align", {"tune": "full"}, marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="its simulation fails")
    ),
    ("clip", {"tune": "lora", "method": "anchored"}),
    ("clip", {"tune": "head", "method": "anchored"}),
]


class Counting(TorchDispatchMode):
    """Counts operator calls, and those among them that make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result, kind = operation(*arguments, **options or {}), operation.overloadpacket
        if arguments and isinstance(arguments[0], simulated_device.OnDevice):
            to_host = kind is aten._to_copy and not isinstance(result, simulated_device.OnDevice)
            self.counts["reads"] += to_host or kind in (aten._local_scalar_dense, aten.nonzero, aten._unique2)
        self.counts["calls"] += 1
        return result


def _counts(model, settings, folder):
    """For few and for many terms, where wide layers are all dense, and then where they are all factored."""
    engine = tiny.engine(model, tiny.dataset(ROWS), folder, micro_batch_size=ROWS, **settings)
    engine.prepare(engine.method.mechanism(folder / "ledger.json", 0), folder)
    engine.objective.begin_step(engine.world)
    found, usual = [], tape._MOST_DENSE_MEMORY
    for tape._MOST_DENSE_MEMORY in (1e9, 0):
        for terms in (tiny.terms_of(engine, sizes) for sizes in (FEW, MANY)):
            engine.objective.prefetch(terms, ROWS)
            with Counting() as counting:
                fast_path.clipped_sum(engine.objective, terms, engine.method.weights, ROWS)
            found.append(counting.counts)
    tape._MOST_DENSE_MEMORY = usual
    return found


@pytest.fixture(scope="module")
def on_the_device():
    if not simulated_device.IS_POSSIBLE:
        pytest.skip("this torch has no backends in Python")
    with ProcessPoolExecutor(1, launching._CONTEXT, simulated_device.install) as process:
        yield lambda *call: process.submit(*call).result(timeout=300)


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_operator_calls_and_device_reads_do_not_grow_with_the_terms(on_the_device, models, tmp_path, family, settings):
    few, many, few_factored, many_factored = on_the_device(_counts, models[family], settings, tmp_path)
    assert few["calls"] > 50 and few["reads"] > 0
    assert many <= few and many_factored <= few_factored
    assert few_factored["reads"] <= few["reads"] + 1 and few_factored["calls"] < 1.5 * few["calls"]
    assert few["reads"] == 1 or settings["tune"] != "lora"


@pytest.mark.parametrize(("family", "settings"), CASES[:2])
def test_nor_do_they_on_the_host(models, tmp_path, family, settings):
    few, many, few_factored, many_factored = _counts(models[family], settings, tmp_path)
    assert few["calls"] > 50 and many <= few and many_factored <= few_factored


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_full_tuning_holds_little_more_than_its_activations_for_any_number_of_terms(rows, tmp_path, size):
    wide = {"hidden_size": 256, "intermediate_size": 1024}
    engine = tiny.engine(tiny.save_model("siglip", tmp_path / "model", projection_size=32, **wide), rows, tune="full")
    terms = tiny.terms_of(engine, [size] * (ROWS // size))
    recorded, _ = fast_path.record(engine.objective, terms, ROWS, lambda rows: None)
    weight = engine.tuning.trained["text_model.encoder.layers.0.mlp.fc1.weight"]
    form, activations = recorded.gradients[weight], ROWS * 24 * sum(weight.shape)
    held = form.values.numel() if isinstance(form, Dense) else form.inputs.numel() + form.output_grads.numel()
    assert held <= 1.25 * activations and isinstance(form, Dense) == (size == 8)
