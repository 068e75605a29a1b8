"""The run report."""

import base64
import json
import math
import re
import sys
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import matplotlib
import numpy as np
import pytest
import tiny
import torch
from datasets import ClassLabel
from matplotlib.figure import Figure

from dpclip.evaluation.report import (
    MOST_POINTS,
    QUERIES,
    Chart,
    Evaluation,
    pieces,
    read_steps,
    sample_queries,
    write_report,
)
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.privacy import accounting
from dpclip.utils.tables import percent

MARKUP = '</bdi><script>alert(1)</script><img src="x.png" onerror=alert(2)> {{ 7 * 7 }} **bold** --- a: &b <!--'


class Page(HTMLParser):
    def __init__(self, private):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((private / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def values(self, *names):
        return [attributes[name] for _, attributes in self.tags for name in names if name in attributes]


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure that is saved."""
    axes, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: axes.extend(self.axes) or save(self, *a, **k))
    return axes


def finish(run):
    """The arguments of `write_report`, after training."""
    with mock.patch("dpclip.training.trainer.write_report") as postponed:
        run.train()
    return postponed.call_args.args


def write_log(private, steps):
    logs = [{"format_version": 1, "step": step, **values} for step, values in steps.items()]
    (private / "steps.jsonl").write_text("".join(json.dumps(log) + "\n" for log in logs))


def test_the_report_shows_the_run_asks_for_nothing_and_keeps_text_as_text(trainer, tmp_path):
    names = [f"<i>{colour}" for colour in tiny.COLOURS]
    held_out = tiny.dataset(8, start=100).remove_columns("caption").cast_column("colour", ClassLabel(names=names))
    held_out = held_out.add_column("caption", [MARKUP, *(f"thing {number}" for number in range(7))])
    labels = {"label_column": "colour", "caption_column": "caption", "labels": names}
    private, engine, result, evaluation = finish(trainer(held_out=held_out, output=tmp_path / "<u>&amp;", **labels))
    computed = accounting._compose.cache_info().misses
    write_report(private, engine, result, evaluation)
    page = Page(private)

    assert accounting._compose.cache_info().misses == computed  # each ε would cost up to a second
    assert "This report is private" in page.text and f"ε = {result.epsilon}," in page.text
    assert {"Loss", "Clipped share (%)", "ε spent", MARKUP, "<i>red", "<u>&amp;"} <= set(page.texts)
    cells = " ".join(filter(None, page.texts))
    for name in ("image_retrieval_recall@1", "acc1"):
        assert re.search(rf"{name} \d+ {percent(result.base[name])} \(.*?\) {percent(result.tuned[name])} \(", cells)
    assert page.text.count("Right answer at rank") == 2 * 2 * QUERIES
    assert not {tag for tag, _ in page.tags} & {"script", "i", "u"}
    assert len(page.values("src")) > QUERIES and all(url.startswith("data:") for url in page.values("src", "href"))
    assert "url(" not in page.text and "@import" not in page.text
    assert not list(result.model_folder.rglob("*.html"))


@pytest.mark.parametrize("settings", [{"method": "nonprivate", "steps": 1}, {"insecure_seed": 0}])
def test_a_run_with_no_guarantee_and_no_scores_says_so_and_shows_no_epsilon(trainer, settings):
    private, *rest = finish(trainer(tune="head", **settings))
    write_report(private, *rest)
    page = Page(private)
    assert "NO privacy guarantee" in page.text and "no evaluation data" in page.text
    assert "Loss" in page.texts and "ε spent" not in page.texts
    assert ("Clipped share (%)" in page.texts) == ("method" not in settings)


def test_charts_follow_the_log_and_a_lost_log_or_full_disk_spoils_nothing(trainer, caplog, drawn):
    private, engine, result, _ = finish(trainer(tune="head"))
    noise = engine.method.plan.noise_std * math.sqrt(engine.parameter_count)
    write_log(private, {1: {"loss": 4.0, "signal_norm": noise / 100}, 2: {"loss": 1.0, "signal_norm": noise}})
    drawn.clear()
    write_report(private, engine, result)
    losses, signals, noises, spent = (list(line.get_ydata()) for axes in drawn for line in axes.lines)
    assert (losses, signals, noises) == ([4, 1], [noise / 100, noise], [noise, noise])
    assert spent == [engine.method.epsilon_after(1), result.epsilon]
    pictures = [base64.b64decode(url.partition(",")[2]).decode() for url in Page(private).values("src")]
    assert [">noise<" in picture for picture in pictures] == [False, True, False]

    (private / "steps.jsonl").unlink()
    write_report(private, engine, replace(result, steps_lost=1))
    assert "as after a crash: 2" in Page(private).text and "Steps lost in crashes" in Page(private).texts

    (private / "report.html").unlink()
    (private / "report.html").mkdir()
    write_report(private, engine, result)
    assert "The model is whole" in caplog.text


def test_training_writes_the_report_with_the_signal_from_before_the_noise(trainer):
    run = trainer(held_out=tiny.dataset(4, start=100), tune="head", noise_multiplier=1000.0, insecure_seed=0)
    run.train()
    signals = read_steps(run._folder.private / "steps.jsonl")["signal_norm"]
    assert len(signals) == 2 and all(0 < signal <= 0.3001 for signal in signals.values())  # three groups of 0.1
    assert {"Signal against noise", "red Thing 100"} <= set(Page(run._folder.private).texts)


def test_a_log_that_was_cut_anywhere_loses_only_the_cut_steps(tmp_path):
    write_log(tmp_path, {step: {"loss": step / 2, "median_norm": None} for step in range(1, 5)})
    path = tmp_path / "steps.jsonl"
    first, second, third, fourth = path.read_text().splitlines(keepends=True)
    for cut in range(len(second) - 1):
        path.write_text(first + second[:cut] + third + fourth[:cut])  # a resumed run appends to the cut line
        assert read_steps(path)["loss"] == {1: 0.5, 3: 1.5}


def test_lines_stay_inside_the_plot_break_at_gaps_and_stay_small(drawn):
    random = np.random.default_rng(0)
    for trial in range(60):
        steps, scale = int(10 ** random.uniform(0, 3.7)), 10 ** random.uniform(-12, 12)
        values = scale * random.random(steps) ** (trial % 3)  # a third are flat
        Chart("", "", {"line": dict(enumerate(values, 1))}, logarithmic=bool(trial % 2)).image(steps)
        ((line,), view) = drawn[-1].lines, drawn[-1].viewLim
        assert len(line.get_xydata()) <= MOST_POINTS + 1
        assert all(view.contains(x, y) for x, y in line.get_xydata())
    assert pieces({1: 5, 2: 6, 4: 7}, 4) == [[(1, 5), (2, 6)], [(4, 7)]]


def test_a_chart_neither_heeds_nor_changes_the_users_matplotlib(drawn, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # importing it now raises
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        before = dict(dict.items(matplotlib.rcParams))  # `rcParams.items` would choose a backend
        Chart("", "", {"line": {1: 1.0, 2: 3.0}}).image(2)
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert drawn[0].lines[0].get_linewidth() < 9


def test_sample_queries_rank_as_the_scores_do_and_pass_over_unreadable_images():
    data = EvalSet(tiny.records(tiny.dataset(7)), ["retrieval"])
    readable, generator = torch.arange(7) != 2, torch.Generator().manual_seed(0)
    texts = torch.randn(7, 8, generator=generator)
    base = Embeddings(torch.randn(6, 8, generator=generator), readable, texts)
    queries = sample_queries(Evaluation(data, base, Embeddings(texts[readable], readable, texts)))["retrieval"]

    assert [query.asked.text[-1] for query in queries] == list("013456")
    assert all(query.answers[1].rank == 1 and query.answers[1].best[0] == (query.expected, True) for query in queries)
    for k in (1, 5):
        hits = sum(query.answers[0].rank <= k for query in queries)
        assert hits / 6 == data.score(base)[f"image_retrieval_recall@{k}"]
