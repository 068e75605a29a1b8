"""Ranking in tiles against the full matrix, and scoring in several processes and with workers."""

import json
import os

import launching
import pytest
import tiny
import torch
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

from dpclip.data.records import Records
from dpclip.evaluation import ranking


@pytest.mark.parametrize("tile", [1, 7, 512])
def test_any_tile_gives_the_full_matrixs_answers(monkeypatch, tile):
    """With copies that tie across tiles, broken rows, and ids that have several matches or none."""
    monkeypatch.setattr(ranking, "_TILE_ON_A_CPU", tile)
    torch.manual_seed(0)
    distinct, copies = torch.randn(12, 100), torch.randint(12, (31,))
    queries, query_ids, gallery_ids = torch.randn(23, 100), torch.randint(11, (23,)), torch.randint(9, (31,))
    queries[3], queries[4], distinct[copies[0]] = torch.nan, 0, torch.inf
    full = (normalize(queries.double()) @ normalize(distinct.double()).T)[:, copies]
    scores, order = full.nan_to_num(-torch.inf).sort(dim=1, descending=True, stable=True)
    has_hit, ranks = ((gallery_ids[order] == query_ids[:, None]) & scores.isfinite()).max(1)
    assert 0 < has_hit.sum() < 22
    for gallery in (distinct[copies], ranking.SelectedRows(distinct, copies)):
        found = ranking.first_hit_ranks(queries, gallery, query_ids, gallery_ids)
        assert torch.equal(found, ranks.double().where(has_hit, torch.inf))
        assert torch.equal(ranking.nearest(queries, gallery), order[:, 0])
        torch.testing.assert_close(ranking.cosines(queries, gallery), full, rtol=0, atol=5e-8, equal_nan=True)


def test_no_tensor_outgrows_a_tile_or_a_list_of_the_queries(monkeypatch):
    monkeypatch.setattr(ranking, "_TILE_ON_A_CPU", 32)
    texts, images, owners, sizes = torch.randn(300, 32), torch.randn(100, 32), torch.arange(300) % 100, []

    class Measuring(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Measuring():
        ranking.retrieval_ranks(ranking.SelectedRows(texts, owners), images, owners)
        ranking.nearest(texts, images)
        ranking.document_ranks(texts, images, torch.arange(100) // 2, torch.arange(300), owners // 2)
    assert max(sizes) == 32 * 32


@pytest.mark.parametrize("task", ["retrieval", "zeroshot"])
def test_two_processes_give_the_scores_of_one(cli, models, parquet, tmp_path, task):
    arguments = ["eval", task, "--model", models["siglip"], "--data", parquet, "--split", "train", "--json"]
    arguments += ["--by", "colour", "--eval-limit", 31]
    assert launching.finish(launching.start(arguments, tmp_path / "log", processes=2)) == [0, 0]
    printed = (tmp_path / "log.0").read_text()
    assert json.JSONDecoder().raw_decode(printed, printed.index("{"))[0] == json.loads(cli(*arguments)[1])


@pytest.fixture
def decoded_here(monkeypatch):
    """The rows whose images this process opens."""
    image, own, rows = Records.image, os.getpid(), []

    def witnessed(records, row, *size):
        rows.extend([row] * (os.getpid() == own))
        return image(records, row, *size)

    monkeypatch.setattr(Records, "image", witnessed)
    return rows


def test_workers_decode_what_a_trainer_scores(trainer, decoded_here):
    found = {}
    for workers in (0, 2):
        run = trainer(held_out=tiny.dataset(9, 100), workers=workers, micro_batch_size=4)
        decoded_here.clear()
        found[workers] = run.evaluate(), len(set(decoded_here))
    assert found[0][1] == 9 and found[2] == (found[0][0], 0)
