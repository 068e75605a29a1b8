"""The long passes of a start."""

import pytest
from neighbours import png
from reading import csv_text, write

from dpclip import DPConfig
from dpclip.data import row_checks, stages
from dpclip.data.splits import read_splits


@pytest.mark.parametrize("count", [0, 1, 33, 2500])
def test_threads_give_every_result_in_order(count):
    assert list(stages.in_threads(str, range(count))) == list(map(str, range(count)))


def test_each_pass_over_the_rows_has_a_bar(tmp_path, monkeypatch):
    write(tmp_path / "a.png", png("a"))
    data, names = write(tmp_path / "data.csv", csv_text([["image", "caption"], ["a.png", "one"]])), set()
    monkeypatch.setattr(stages.progress, "bar", lambda items, desc, **_: names.add(desc) or items)
    records, _ = read_splits(DPConfig(), data, None, None)
    assert list(records.captions) == [("one",)] and not row_checks.find_unreadable(records, [0])
    assert names >= {"Reading rows", "Hashing images", "Checking paths", "Checking images", "Reading captions"}
