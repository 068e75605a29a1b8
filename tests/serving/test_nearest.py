"""The exact search, and reading vectors from files of any writer."""

import faiss
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from dpclip.serving import index_file, nearest
from dpclip.serving.index_file import About, IndexFile


@pytest.mark.parametrize("seed", range(30))
def test_it_equals_a_stable_sort_of_all_scores(seed):
    random = np.random.default_rng(seed)
    rows, queries = (random.integers(-2, 3, (random.integers(1, most), 4)).astype(np.float32) for most in (200, 9))
    count = int(random.integers(1, len(rows) + 1))
    blocks = np.split(rows @ queries.T, np.unique(random.integers(1, len(rows) + 1, 12))[:-1])
    scores, places = nearest.nearest(blocks, len(queries), count)
    expected = np.argsort(-queries @ rows.T, kind="stable")[:, :count]
    assert (places == expected).all() and (scores == np.take_along_axis(queries @ rows.T, expected, 1)).all()


def written(path, rows, width):
    vectors = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    with path.open("wb") as file:
        index_file.write(file, About("m", None, "image", {}), pa.table({"id": range(rows)}), width, vectors.__getitem__)
    return vectors


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5000, 3), (4097, 1152)])
def test_own_vectors_are_read_with_no_decoding(tmp_path, monkeypatch, rows, width):
    vectors = written(path := tmp_path / "index", rows, width)
    assert (np.stack(parquet.read_table(path)["embedding"].to_numpy()) == vectors).all()
    monkeypatch.setattr(IndexFile, "_batches", None)
    assert (np.concatenate(list(IndexFile(path).vectors())) == vectors).all()


@pytest.mark.parametrize("count", [1, 20])
def test_it_finds_what_faiss_does(tmp_path, count):
    rows = written(path := tmp_path / "index", 40_000, 64)
    queries = np.random.default_rng(1).standard_normal((count, 64), np.float32)
    expected = faiss.knn(queries, rows, 10, faiss.METRIC_INNER_PRODUCT)
    scores, places = nearest.nearest(IndexFile(path).products(queries), count, 10)
    assert (places == expected[1]).all() and np.allclose(scores, expected[0], atol=1e-4)


RAW = {"compression": "none", "use_dictionary": False, "data_page_version": "1.0"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        RAW,
        RAW | {"data_page_size": 1000},
        RAW | {"max_rows_per_page": 4999},
        RAW | {"data_page_version": "2.0"},
        RAW | {"write_page_checksum": True},
        RAW | {"use_byte_stream_split": True},
        RAW | {"write_page_index": True, "row_group_size": 1500},
        RAW | {"use_dictionary": True, "dictionary_pagesize_limit": 100},
        RAW | {"compression": "zstd"},
    ],
)
def test_a_file_that_its_owner_wrote_again_reads_the_same(tmp_path, options):
    vectors = written(path := tmp_path / "index", 5000, 8)
    parquet.write_table(parquet.read_table(path).select(["embedding", "id"]), path, **options)
    file, places = IndexFile(path), np.array([[4999, 0], [1024, 1023], [1500, 4999]])
    assert (np.concatenate(list(file.vectors())) == vectors).all()
    assert np.allclose(np.concatenate(list(file.products(vectors[:1]))), vectors @ vectors[:1].T, atol=1e-5)
    assert file.rows_at(places) == {place: {"id": place} for place in places.ravel()}
