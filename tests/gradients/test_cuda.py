"""What only a GPU can show. Where there is one, the other tests use it too."""

import pytest
import tiny
import torch
from oracle import assert_same_as_reference
from tiny import flat

from dpclip.gradients import fast_path
from dpclip.privacy.randomness import RandomStream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("settings", [{"tune": "head"}, {"last_layers": 1}, {"tune": "full"}])
def test_workers_and_the_cache_feed_the_device(models, rows, tmp_path, settings):
    engine = tiny.engine(models["siglip"], rows, tmp_path, workers=2, **settings)
    assert engine.objective.parameters[0].is_cuda
    for _ in range(2):
        assert_same_as_reference(engine, tiny.terms_of(engine, [3, 9, 2]), micro_batch=8)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_in_bf16_a_unit_moves_the_sum_by_at_most_the_sensitivity(models, rows, tune):
    engine = tiny.engine(models["siglip"], rows, tune=tune, precision="bf16", clip_norm=0.01)
    terms = tiny.terms_of(engine, [4, 3, 5, 2, 4, 3, 6, 5])

    def clipped_sum(terms):
        return flat(fast_path.clipped_sum(engine.objective, terms, engine.method.weights, 12).sums)

    for shrunk in range(len(terms)):
        without = [term[1:] if i == shrunk else term for i, term in enumerate(terms)]
        assert (clipped_sum(terms) - clipped_sum(without)).norm() <= 0.02


def test_noise_on_the_device_is_the_hosts():
    on_host, on_device = torch.zeros(600_000), torch.zeros(600_000, device="cuda")
    for tensor in (on_host, on_device):
        RandomStream("test", 0).add_gaussian_(tensor, 2.0)
    torch.testing.assert_close(on_device.cpu(), on_host)


def test_a_run_takes_bf16_where_the_device_has_it(trainer):
    run = trainer(precision="auto", held_out=tiny.dataset(8, 100))
    assert run._engine.bf16 == torch.cuda.is_bf16_supported(including_emulation=False)
    assert run.train().privacy["private"] and flat(run.model.parameters()).isfinite().all()
