"""`dpclip embed` and `dpclip search`."""

import json
import stat

import numpy as np
import pytest
from pyarrow import parquet as pq
from releases import refusal


@pytest.fixture
def index(cli, models, parquet, tmp_path):
    def embed(*flags):
        path = tmp_path / "index.parquet"
        status, out, err = cli("embed", "--model", models["siglip"], "--data", parquet, "--output", path, *flags)
        assert status == 0 and "Embeddings of private data are private" in out, err
        return path

    return embed


def test_an_image_or_a_text_finds_itself(cli, index, rows, tmp_path):
    path = index()
    stored = pq.read_table(path)
    vectors = np.stack(stored["embedding"].to_numpy())
    assert vectors.dtype == np.float32 and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert stored["caption"].to_pylist() == list(rows["caption"]) and stat.S_IMODE(path.stat().st_mode) == 0o600
    rows[7]["image"].save(tmp_path / "query.png")
    found = json.loads(cli("search", path, "--image", tmp_path / "query.png", "--top-k", 3, "--json")[1])["results"]
    assert [own["id"] for own in found] == np.argsort(-vectors @ vectors[7])[:3].tolist() and found[0]["row"] == 7
    path.unlink()
    status, out, _ = cli("search", index("--side", "text"), "--text", rows[3]["caption"], "--top-k", 1)
    assert status == 0 and rows[3]["caption"] in out and "1.0000" in out


def test_mistakes_in_embedding_and_searching(cli, index, models, parquet, tmp_path):
    path, source = index(), ["embed", "--model", models["clip"], "--data", parquet, "--output"]
    (tmp_path / "cut.parquet").write_bytes(path.read_bytes()[:-100])
    (tmp_path / "blank.jsonl").write_text('{"_id": "q1", "text": "red"}\n{"_id": "q2", "text": " "}\n')
    for arguments, message in (
        ([*source, path], "nothing is overwritten"),
        ([*source, path / "below.parquet"], "Cannot write"),
        (["search", path], "--text or --image"),
        (["search", path, "--text", "a", "--model", models["clip"]], "not the model that wrote"),
        (["search", path, "--image", path], "Cannot read the image"),
        (["search", path, "--queries", tmp_path / "blank.jsonl"], "'q2' has no text"),
        (["search", parquet / "train.parquet", "--text", "a"], "dpclip embed"),
        (["search", tmp_path / "cut.parquet", "--text", "a"], "dpclip embed"),
    ):
        assert message in refusal(cli(*arguments))
