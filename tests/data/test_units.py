"""What a sampled unit brings to a step: its own pairs, uniformly, and fresh views."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset, concatenate_datasets
from PIL import Image

from dpclip import DPConfig
from dpclip.data import captions, images
from dpclip.data.units import Units
from dpclip.encoding.pixels import Decoder

CELLS = ["red", "Ünï ", "7 dogs\n", " padded", "", " ", None, '["a", "b"]', "[]", "[no list]", "a <image>", "\u00a0"]
IMAGE = tiny.png(tiny.picture(0))


def units_of(cells, people, **settings):
    whole = Dataset.from_dict({"image": [IMAGE] * len(people), "caption": cells, "person": people})
    parts = concatenate_datasets([whole.shard(3, i).flatten_indices(keep_in_memory=True) for i in range(3)])
    config = DPConfig(unit_column="person", insecure_seed=0, **settings)
    return Units(tiny.records(parts, unit_column="person"), config)


@pytest.mark.parametrize("seed", range(3))
def test_a_unit_draws_from_the_captions_of_its_own_rows_and_from_all_of_them(seed):
    random = np.random.default_rng(seed)
    cells = ["red", *(CELLS[i] for i in random.integers(len(CELLS), size=59))]
    units = units_of(cells, random.integers(12, size=60).tolist(), pairs_per_unit=100)
    order = random.permutation(len(units)).tolist()
    for unit, drawn in zip(order, units.draw(order), strict=True):
        expected = [(unit, row, text) for row in units.rows(unit) for text in units.texts[row]]
        assert sorted(pair[:3] for pair in drawn) == sorted(expected)
        assert [pair[:3] for pair in units.all_pairs(unit)] == expected
    assert units.draw([]) == []


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_choice_and_order_of_a_units_own_pairs_is_as_likely(size):
    units = units_of(["a", "other", "", '["b", "c"]', "d"], [0, 1, 0, 0, 0], pairs_per_unit=size)
    orders = set(permutations("abcd", size))
    counts = Counter(tuple(pair.caption for pair in drawn) for drawn in units.draw([0] * 200 * len(orders)))
    assert set(counts) == orders and 150 < min(counts.values()) <= max(counts.values()) < 250
    assert [pair.row for pair in units.draw_pairs(1)] == [1]


def test_a_cell_is_parsed_once_and_a_draw_reads_no_row_but_the_one_that_it_gives(monkeypatch):
    cells, parsed, read, take = [f"row {row}" for row in range(300)], [], [], captions.Captions.take
    monkeypatch.setattr(captions, "_ROWS_A_BATCH", 128)
    monkeypatch.setattr(captions.Captions, "_captions_in", lambda _, cell, __: parsed.append(cell) or (cell,))
    units = units_of(cells, [0] * 300)
    assert list(units.texts) == [(cell,) for cell in cells]
    monkeypatch.setattr(captions.Captions, "take", lambda self, rows: read.extend(rows) or take(self, rows))
    assert [pair.caption for pair in units.draw_pairs(0)] == [cells[row] for row in read]
    assert parsed == cells


def test_views_are_fresh_each_draw_unless_fixed(rows):
    config = DPConfig(views=2)
    fresh, fixed = (Units(tiny.records(rows), config, fixed_views=fixed) for fixed in (False, True))
    assert fresh.draw_pairs(0) != fresh.draw_pairs(0)
    assert fixed.draw_pairs(0) == fixed.draw_pairs(0)
    assert fixed.draw_pairs(0)[0].views != fixed.draw_pairs(1)[0].views
    decoder = Decoder(
        fresh.records, lambda images, **_: {"pixel_values": torch.zeros(len(seen.extend(images) or seen))}
    )
    seen = []
    decoder.inputs(fresh.draw_pairs(3)[0])
    original, *views = (image.tobytes() for image in seen)
    assert original == tiny.picture(3).tobytes() and len({original, *views}) == 3


def test_a_view_is_a_large_crop_of_any_image():
    random = np.random.default_rng(0)
    for _ in range(200):
        image = Image.new("RGB", tuple(random.integers(1, 50, 2)), (100, 100, 100))
        view = images.augment(image, tuple(random.choice([1e-16, 1.0, random.random()], images.VIEW_DRAWS)))
        assert 0.5 <= view.width * view.height / (image.width * image.height) <= 1
        assert np.asarray(view).min() >= 75  # never past the edge
