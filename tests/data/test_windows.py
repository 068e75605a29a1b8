"""Long texts: split into windows, one drawn for training, and all pooled for scores."""

import json
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from torch.nn import functional

from dpclip import DPConfig
from dpclip.data.captions import MOST_CHARACTERS, Windows
from dpclip.data.units import Units
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning

FILLER = "as was seen before. nothing else is new. "
BY_LETTER = Windows(len, 12)


def reports(rows):
    return rows.remove_columns("caption").add_column("caption", [FILLER + caption for caption in rows["caption"]])


@pytest.mark.parametrize(
    ("text", "windows"),
    [
        ("it  fits  as  it  is", ["it  fits  as  it  is"]),
        ("No. Yes. It is 1.5 cm. End", ["No. Yes.", "It is 1.5 cm.", "End"]),
        ("one line\r\nand another", ["one line", "and another"]),
        ("a sentence that is far too long", ["a sentence", "that is far too", "long"]),
        ("双肺纹理清晰未见异常。心影大小正常。", ["双肺纹理清晰未见异常。", "心影大小正常。"]),
        ("", [""]),
    ],
)
def test_windows_hold_whole_sentences_where_they_fit(text, windows):
    assert list(BY_LETTER(text)) == windows


@pytest.mark.parametrize("family", ["siglip", "clip", "naflex", "vit-bert"])
def test_windows_fit_the_tower_and_lose_no_character(models, family):
    encoder, random = load_encoder(models[family]), np.random.default_rng(0)
    split, tokenizer = encoder.splitter("windows"), encoder.processor.tokenizer
    for _ in range(20):
        text = "red " + "".join(random.choice([*"abcdefgh", " ", ". ", "\n", "x" * 30], size=random.integers(20, 99)))
        windows = split(text)
        assert "".join("".join(windows).split()) == "".join(text.split())
        assert max(map(len, tokenizer(list(windows)).input_ids)) <= tokenizer.model_max_length


def test_a_huge_word_is_bounded_and_never_reaches_the_tokenizer_whole():
    seen = []
    windows = Windows(lambda word: seen.append(len(word)) or len(word), 60)("x" * 10 * MOST_CHARACTERS)
    assert sum(map(len, windows)) == MOST_CHARACTERS and max(map(len, windows)) <= 60 and max(seen) <= 1000


@pytest.mark.parametrize("long_text", ["windows", "cut"])
def test_training_draws_each_of_a_units_own_windows_as_often(models, rows, long_text):
    units = tiny.engine(models["clip"], reports(rows), long_text=long_text).units
    own = (
        {"as was seen before.", "nothing else is new.", "red Thing 4"}
        if long_text == "windows"
        else {FILLER + "red Thing 4"}
    )
    drawn = Counter(pair.caption for [pair] in units.draw([4] * 900))
    assert set(drawn) == own == {pair.caption for pair in units.all_pairs(4)}
    assert all(abs(count - 900 / len(own)) < 70 for count in drawn.values())


def test_the_choice_of_window_is_secret_unless_seeded(rows):
    def drawn(seed):
        torch.manual_seed(0), np.random.seed(0)
        return Units(tiny.records(reports(rows)), DPConfig(insecure_seed=seed), split=BY_LETTER).draw([0] * 64)

    assert drawn(None) != drawn(None) and drawn(1) == drawn(1)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_pooled_text_has_the_same_bits_among_any_others(models, rows, tmp_path, family):
    def embedded(texts, cache):
        embedder = Embedder(Tuning(load_encoder(models[family])), ONE_PROCESS, 4, DPConfig(cache_dir=tmp_path / cache))
        return embedder.texts(tiny.records(rows), texts)

    alone, among = embedded([FILLER, "red"], "a"), embedded(["a b", 3 * FILLER + "blue", FILLER, "red"], "b")
    assert torch.equal(alone, among[2:])


def test_embed_gives_the_mean_of_the_windows_or_the_cut(cli, models, rows, tmp_path):
    reports(rows.select([0])).to_parquet(data := tmp_path / "reports.parquet")
    encoder = load_encoder(models["siglip"])
    read = {"windows": encoder.splitter("windows")(FILLER + "red Thing 0"), "cut": [FILLER]}
    for long_text, texts in read.items():
        flags = "--side", "text", "--long-text", long_text, "--output", tmp_path / f"{long_text}.parquet"
        assert cli("embed", "--model", models["siglip"], "--data", data, *flags)[0] == 0
        expected = functional.normalize(encoder.embed("text", encoder.text_inputs(texts)).mean(0), dim=0)
        [found] = pq.read_table(flags[-1])["embedding"].to_pylist()
        assert found == pytest.approx(expected.tolist(), abs=1e-5)


def test_what_follows_the_filler_is_learnt_and_scored_only_with_windows(cli, models, rows, tmp_path):
    reports(rows).to_parquet(data := tmp_path / "reports.parquet")
    flags = ["--model", models["siglip"], "--data", data, "--eval-data", data, "--method", "nonprivate", "--json"]
    flags += ["--tune", "full", "--batch-size", 32, "--learning-rate", 0.003, "--insecure-seed", 0]
    flags += ["--accept", "held-out-overlap"]  # the scores are to show what was learnt by heart
    scores = {}
    for long_text, steps in (("windows", 70), ("cut", 1)):  # cut, all texts are the same, so no steps could help
        own = ["--long-text", long_text, "--steps", steps, "--output", tmp_path / long_text]
        trained = json.loads(cli("train", *flags, *own)[1])
        again = cli("eval", "retrieval", "--run", tmp_path / long_text, "--json")[1]
        scores[long_text] = trained["tuned"]["image_retrieval_recall@5"]
        assert json.loads(again)["metrics"]["image_retrieval_recall@5"] == scores[long_text]
    assert scores["cut"] == pytest.approx(5 / 32) and scores["windows"] > 0.4
