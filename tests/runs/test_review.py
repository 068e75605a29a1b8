"""The page for a privacy officer."""

import hashlib
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from releases import files_in, record_of, refusal
from siblings import beside, edit, first, people, twin  # noqa: F401

from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.runs import wording
from dpclip.utils.errors import CODES

# ruff: noqa: F811
HOSTILE = '<img src=x onerror="1">{{7*7}}'
REASSURING = ("passes verification", "Approved for publication", "ε = ", "times in 100,")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.tags[-1:] != ["style"]:
            self.pieces.append(data)


@pytest.fixture
def review(done):
    def run(root):
        values = done("review", root)
        return values, Page(values["page"])

    return run


def test_the_page_has_all_that_is_signed_and_changes_nothing_else(first, review):
    second, before = twin(first, "second"), files_in(first)
    values, page = review(first / "model")
    stated = record_of(first / "model")
    assert values["page"] == str(first / "private/review.html") and values["verified"]
    assert {name: content for name, content in files_in(first).items() if name != "private/review.html"} == before
    assert [run["run"] for run in values["related"]["runs"]] == [str(first), str(second)]
    assert values["related"]["epsilon"] > values["epsilon"] == stated["epsilon"]
    assert values["sha256"] == hashlib.sha256(before["model/privacy.json"]).hexdigest()
    expected = [values["sha256"], f"ε = {stated['epsilon']}", f"come to ε = {values['related']['epsilon']}"]
    expected += [*stated["files"], "privacy.json", "value of “patient”", "Signature", "planned beforehand", *REASSURING]
    assert [words for words in expected if words not in page.text] == []
    plotted = re.search(r"not in it: by guessing1% this release([\d.]+)% all runs([\d.]+)%", page.text)
    assert 0 <= float(plotted[1]) - 100 * stated["membership_test"][0]["true_positive_rate"] < 0.1
    assert float(plotted[2]) > float(plotted[1])
    assert page.tags.count("svg") == 1 and not {"script", "img", "a", "iframe"} & set(page.tags)
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]


def test_every_code_has_its_words_on_the_page(first, review):
    assert sorted(wording.ACCEPTED) == sorted(CODES)
    assert "overruled None." in review(first)[1].text
    (path := first / "private/accepted.json").write_text(json.dumps({"format_version": 1, "accepted": CODES}))
    text = review(first)[1].text
    assert all(f"{words} ({code})" in text for code, (_, words) in wording.ACCEPTED.items())
    path.write_text("{")
    assert "The list of overruled checks cannot be read" in review(first)[1].text


def test_an_ancestors_codes_and_the_scores_are_shown_with_what_is_published(first, beside, review):
    (first / "private/accepted.json").write_text(json.dumps({"format_version": 1, "accepted": ["key-spelling"]}))
    root = beside("child", base=first / "model", eval_fraction=0.4, private_scores=True, declared_units=20)
    text, result = review(root)[1].text, json.loads((root / "private/result.json").read_text())
    name = "image_retrieval_recall@1"
    sets = result, result["private_scores"]
    cells = [f"{100 * own['base'][name]:.1f} → {100 * own['tuned'][name]:.1f}" for own in sets]
    assert "Test data, exactprivateTest data, with noisepublished" in text
    assert f"{wording.SCORES[name]}{''.join(cells)}" in text and "(key-spelling, earlier run)" in text


@pytest.mark.parametrize("fault", ["changed", "unreadable", "missing", "no guarantee"])
def test_a_release_that_fails_gets_a_page_with_nothing_reassuring(first, beside, review, fault):
    root = beside("seeded", insecure_seed=0) if fault == "no guarantee" else first
    twin(root, "second")
    if fault == "changed":
        (root / "model/model.safetensors").write_text("other weights")
    elif fault == "unreadable":
        (root / "model/privacy.json").write_text("[")
    elif fault == "missing":
        (root / "model/privacy.json").unlink()
    values, page = review(root)
    assert not values["verified"] and values["epsilon"] is None and "svg" not in page.tags
    assert ("NO privacy guarantee" if fault == "no guarantee" else "FAILS verification") in page.text[:300]
    assert [words for words in REASSURING if words in page.text] == []
    assert ("model.safetensors has changed" in page.text) == (fault == "changed")


def test_a_sibling_with_no_guarantee_is_said_at_the_top(first, beside, review):
    beside("seeded", insecure_seed=0)
    values, page = review(first)
    assert values["verified"] and values["related"]["epsilon"] is None
    assert "NO limit is known to hold" in page.text.partition("Who is protected")[0]


def test_users_text_stays_text_in_a_classifiers_page(done, models, review, tmp_path):
    rows = people().rename_column("patient", HOSTILE).remove_columns("colour")
    rows.add_column("label", ["<b>one", "\u202etwo"] * 16).to_parquet(data := tmp_path / "rows.parquet")
    (labels := tmp_path / "labels.txt").write_text("<b>one\n\u202etwo", encoding="utf-8")
    flags = ["--data", data, "--labels", labels, "--unit-column", HOSTILE, "--eval-fraction", 0.3, "--epsilon", 2]
    done("prototypes", "--model", models["clip"], *flags, "--output", root := tmp_path / "runs" / HOSTILE)
    twin(root, "<script>\x1b[2J")
    (root / "model/<iframe>.txt").touch()
    values, page = review(root)
    assert values["verified"] and len(values["related"]["runs"]) == 2
    assert not {"script", "img", "iframe"} & set(page.tags) and "onerror" not in dict(page.attributes)
    assert all(text in page.text for text in (f"“{HOSTILE}”", "<b>one", r"\u202etwo", r"<script>\x1b[2J", "<iframe>"))
    assert "\u202e" not in page.text and wording.SCORES["balanced_accuracy"] in page.text


def test_a_stored_run_is_reviewed_without_its_data(review, tmp_path):
    samples = shutil.copytree(Path(__file__).parents[1] / "format_2", tmp_path / "samples")
    values, page = review(samples / "finished")
    assert values["epsilon"] == 8 < values["related"]["epsilon"]
    assert all(words in page.text for words in ("not a person", "a cap of ε = 8", "may never have been checked"))


def test_an_unfinished_run_or_a_wrong_path_is_refused(first, cli):
    release = shutil.move(first / "model", first.with_name("export"))
    assert "has not finished" in refusal(cli("review", first))
    for path in (release, first.parent, first.with_name("gone"), first / "private/ledger.json"):
        assert "There is no run at" in refusal(cli("review", path))
    assert not (first / "private/review.html").exists()


def test_a_cap_for_each_person_counts_once_and_says_what_it_protects_less(beside, review, tmp_path):
    account = Account.create(tmp_path / "account", cap := Cap(4.0, 1e-5, per_unit=True), "patient")
    paid = {"account": str(account.folder), "noise_multiplier": None, "share": 0.6}
    january = beside("january", **paid)
    values, page = review(beside("february", people(20), january / "model", **paid))
    assert len(values["related"]["runs"]) == 2 and values["related"]["epsilon"] == 4
    assert "Each person has their own cap of ε = 4" in page.text
    assert f"twice the room: ε = {cap.one_job_epsilon}." in page.text


@pytest.mark.parametrize("name", ["result.json", "ledger.json", "config.yaml"])
def test_a_damaged_private_file_costs_the_page_only_what_that_held(first, review, name):
    (first / "private" / name).write_text('{"assessment": 3, "tuned": {"acc1": "x"}}')
    values, page = review(first)
    assert values["verified"] and "No scores were found" in page.text
    assert ("NO limit is known" in page.text) == (values["related"]["epsilon"] is None) == (name != "result.json")


def test_an_earlier_run_with_no_guarantee_is_not_said_to_be_covered(beside, review):
    base = beside("base", people(100), method="nonprivate", noise_multiplier=None)
    text = review(beside("own", base=base / "model", disjoint_units=True))[1].text
    assert "Before you sign" in text and "earlier data that this limit does not cover" in text and "1 of the 2" in text
