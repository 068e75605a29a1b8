"""Decoding gives the processor's own pixels, in this process or in workers."""

import io
import multiprocessing
import os
import signal

import numpy as np
import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file

from dpclip.data.units import Pair
from dpclip.encoding.pixels import Decoder, PixelFeed
from dpclip.utils.devices import default_workers
from dpclip.utils.errors import UserError

CLIP, SIGLIP = transformers.CLIPImageProcessorPil, transformers.SiglipImageProcessorPil
PROCESSORS = [
    SIGLIP(size={"height": 32, "width": 48}),
    CLIP(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
    CLIP(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}, resample=2, do_normalize=False),
]


def records_of(kind, sizes):
    def saved(seed, size):
        coarse, file = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8), io.BytesIO()
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, kind, quality=95)
        return file.getvalue()

    images = [*(saved(*own) for own in enumerate(sizes)), b"broken"]
    return tiny.records(Dataset.from_dict({"image": images, "caption": ["a"] * len(images)}))


def pairs_of(rows):
    return tuple(Pair(row, row, "a", 0) for row in rows)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("kind", "most_side"), [("PNG", 200), ("JPEG", 63)])
def test_bytes_give_the_processors_own_pixels(processor, kind, most_side):
    records = records_of(kind, map(tuple, np.random.default_rng(0).integers(5, most_side, (20, 2)).tolist()))
    feed, pairs = PixelFeed(Decoder(records, processor, reduces=True)), pairs_of(range(21))
    assert feed.decoder[pairs]["pixel_values"].dtype == torch.uint8
    found = feed.take(pairs)["pixel_values"]
    expected = processor(list(map(records.image, range(20))), return_tensors="pt")["pixel_values"]
    assert torch.equal(found[:20], expected) and found[20].isnan().all() and feed.unreadable_rows == {20}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_large_jpeg_is_reduced_for_training_alone(processor):
    records, [pair] = records_of("JPEG", [(320, 240)]), pairs_of([0])
    expected = processor([records.image(0)], return_tensors="pt")["pixel_values"]
    assert torch.equal(Decoder(records, processor).inputs(pair)["pixel_values"], expected)
    assert 0 < (Decoder(records, processor, reduces=True).inputs(pair)["pixel_values"] - expected).abs().mean() < 0.03


def test_reduced_pixels_stay_what_caches_hold():
    records, [pair] = records_of("JPEG", [(330, 250)]), pairs_of([0])
    reduced = torch.from_numpy(np.array(records.image(0, 48))).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(reduced, (32, 48), mode="bicubic", antialias=True)
    assert torch.equal(Decoder(records, PROCESSORS[0], reduces=True)[(pair,)]["pixel_values"], expected)


def test_a_processor_that_does_more_is_left_to_do_it():
    class Own(SIGLIP):
        pass

    others = [Own(), transformers.Siglip2ImageProcessorPil(), CLIP(do_resize=False), CLIP(size={"shortest_edge": 9})]
    others.append(transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}))
    assert not any(Decoder(None, processor, reduces=True).reduces for processor in others)


def test_reduced_and_whole_images_never_share_a_cache_entry(models, rows):
    pair = pairs_of([0])
    keys = [
        tiny.engine(models["clip"], rows, tune="head", reduce_jpegs=x).pairs._keys("image", pair) for x in (True, False)
    ]
    assert keys[0] != keys[1]


def test_workers_share_a_pass_and_an_unannounced_one_changes_nothing():
    decoder = Decoder(records_of("PNG", [(9, 9)] * 40), PROCESSORS[0], reduces=True)
    helped, passes = PixelFeed(decoder, workers=2), [pairs_of(range(37)), pairs_of([3]), pairs_of(range(20, 40))]
    helped.prefetch(passes)
    for pairs in (passes[0], pairs_of([7, 8]), *passes[1:]):
        assert torch.equal(helped.take(pairs)["pixel_values"], PixelFeed(decoder).take(pairs)["pixel_values"])
    helped.close()


def test_every_worker_shares_the_first_pass_and_a_larger_pass_takes_no_more_operators():
    feed = PixelFeed(Decoder(records_of("PNG", [(9, 9)] * 200), PROCESSORS[0], reduces=True), workers=2)
    passes, counts = [pairs_of(range(size)) for size in (4, 4, 32, 200)], []
    feed.prefetch(passes)
    assert list(map(len, feed._tasks)) == [2, 2, 4, 16, 16, 100, 100]
    for pairs in passes:
        with torch.profiler.profile() as profile:
            feed.take(pairs)
        counts.append(sum(event.cpu_parent is None for event in profile.events()))
    feed.close()
    assert 0 < counts[2] == counts[3]


def test_a_killed_worker_gives_a_message_and_the_run_resumes(trainer, tmp_path, no_dry_run):
    class Killer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            for child in set(multiprocessing.active_children()) - others:
                os.kill(child.pid, signal.SIGKILL)

    others, settings = set(multiprocessing.active_children()), {"output": tmp_path / "run", "steps": 4}
    with pytest.raises(UserError, match=r"decodes images has failed.*--workers"):
        trainer(workers=1, callbacks=[Killer()], **settings).train()
    assert trainer(resume=True, **settings).train().privacy["private"]


def test_workers_follow_the_cores_that_each_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert [default_workers(torch.device(kind)) for kind in ("cuda", "cpu")] == [23, 0]


@pytest.mark.parametrize("settings", [{"views": 1}, {"last_layers": 1}])
def test_workers_decode_every_image_and_change_nothing(trainer, rows, monkeypatch, caplog, no_dry_run, settings):
    broken = Dataset.from_list([{"image": {"bytes": b"broken", "path": None}, "caption": "a", "colour": 0}])
    table = Dataset.from_list([*rows.data.to_pylist(), *broken.data.to_pylist()])
    settings = settings | {"train": table, "insecure_seed": 0, "batch_size": 33, "group_size": 6, "micro_batch_size": 8}
    alone, helped = (trainer(workers=workers, **settings) for workers in (0, 2))
    expected = load_file(alone.train().model_folder / "model.safetensors")
    decode, decoded_here = Decoder.__getitem__, []
    monkeypatch.setattr(Decoder, "__getitem__", lambda self, pairs: decoded_here.extend(pairs) or decode(self, pairs))
    caplog.clear()
    torch.testing.assert_close(load_file(helped.train().model_folder / "model.safetensors"), expected)
    assert len(decoded_here) == 0
    assert "as at: row 32" in caplog.text
