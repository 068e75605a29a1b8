"""A person is one unit: in N, in the clipped sum, and on one side of the hold-out."""

import logging
import shlex

import numpy as np
import pytest
import tiny
from datasets import Dataset
from reading import read, write

from dpclip import DPConfig, UserError
from dpclip.data.checks import key_refusals
from dpclip.data.keys import is_held_out
from dpclip.data.splits import hold_out
from dpclip.data.units import Pair
from dpclip.gradients import fast_path
from dpclip.training.datasets import announce_data, load_data
from dpclip.utils.files import make_private_folder

PNG = [tiny.png(tiny.picture(seed)) for seed in range(64)]
C = 0.01  # far below every norm, so that the bound is at its tightest


def people(keys, start=0, column="patient"):
    images = [PNG[(start + row) % len(PNG)] for row in range(len(keys))]
    return Dataset.from_dict({"image": images, "caption": [f"row {row}" for row in range(len(keys))], column: keys})


def reasons(rows, **settings):
    return "\n".join(map(str, key_refusals(read(rows, **settings).records)))


@pytest.mark.parametrize(
    ("method", "most_pairs"), [("gcl", 1), ("gcl", 4), ("gcl", 500), ("batch", 40), ("anchored", 500)]
)
def test_a_person_with_500_rows_moves_the_sum_by_at_most_the_sensitivity(models, tmp_path, method, most_pairs):
    """Neighbours as the guarantee has them: the same N slots and the same coins, and one slot left empty."""
    keys = [*map(str, range(11)), *["17", "17.0", " 17", "17 "] * 125]
    present = people(keys)
    absent = people(keys[:12]).remove_columns("caption").add_column("caption", [*present["caption"][:11], None])
    settings = {"method": method, "unit_column": "patient", "pairs_per_unit": most_pairs, "clip_norm": C}
    if method == "anchored":  # a sketch is a release of its own
        tiny.dataset(6, 100).to_parquet(settings.setdefault("negatives", tmp_path / "public.parquet"))

    def clipped_sum(rows, name):
        engine = tiny.engine(models["siglip"], rows, batch_size=12, group_size=3, steps=1, image_size=16, **settings)
        mechanism = engine.method.mechanism(make_private_folder(tmp_path / name) / "ledger.json", 0)
        engine.prepare(mechanism, tmp_path / name)
        engine.objective.begin_step(engine.world)
        terms = [list(map(Pair.from_json, term)) for term in engine._draw(mechanism)]
        own = [count for term in terms if (count := sum(pair.row >= 11 for pair in term))]
        assert (len(engine.units), own) == (12, [most_pairs] if rows is present else [])
        return tiny.flat(fast_path.clipped_sum(engine.objective, terms, mechanism.weights, 128).sums), mechanism

    (with_them, mechanism), (without, _) = clipped_sum(present, "a"), clipped_sum(absent, "b")
    assert 0 < (with_them - without).norm() <= mechanism.statement()["sensitivity"] * (1 + 1e-4)


def test_control_the_same_rows_as_separate_units_break_that_bound(models, tmp_path):
    rows = people(["17"] * 60)
    engine = tiny.engine(models["siglip"], rows, batch_size=60, group_size=3, clip_norm=C, image_size=16)
    mechanism = engine.method.mechanism(tmp_path / "ledger.json", 0)
    terms = [list(map(Pair.from_json, term)) for term in engine._draw(mechanism)]
    assert tiny.flat(fast_path.clipped_sum(engine.objective, terms, mechanism.weights, 64).sums).norm() > 2 * C


@pytest.mark.parametrize("method", ["gcl", "anchored", "batch", "nonprivate"])
def test_every_method_trains_on_people_and_scores_held_out_ones(trainer, method):
    keys = [f"p{row % 16}" for row in range(48)]
    kept = sum(not is_held_out(key, 0.3) for key in set(keys))
    settings = {"unit_column": "Patient", "pairs_per_unit": 2, "eval_fraction": 0.3, "batch_size": 6, "steps": 1}
    result = trainer(train=people(keys), method=method, noise_multiplier=0, declared_units=None, **settings).train()
    assert result.privacy["units"] == kept < 16 and result.tuned
    assert "recall" not in (result.model_folder / "README.md").read_text()


def test_keys_have_one_spelling_and_look_alikes_stay_apart_and_are_refused():
    for keys in (["17", "17.0", " 17", "17\xa0"], [17, 17], [17.0, 17.0]):
        assert read(people(keys), unit_column="patient").records.unit_keys == ["17"] * len(keys)
    for keys in (["17", "017"], ["ab", "AB"], ["P007", "P7"], ["17", "17.00"], ["A Lee", "A\xa0Lee"]):
        assert len(read(people(keys), unit_column="patient")) == 2
        assert f"{keys[0]!r} and {keys[1]!r}" in reasons(people(keys), unit_column="patient")
    assert reasons(people(["1", "10", "100", "101", "11", "1.1", "1e1"]), unit_column="patient") == ""
    assert "'N/A', '1.2E+15'" in reasons(people(["N/A", "1.2E+15"]), unit_column="patient")


@pytest.mark.parametrize("keys", [["a", None], ["a", " "], [1.0, float("nan")]])
def test_a_missing_key_is_refused(keys):
    with pytest.raises(UserError, match=r"Row 1 .* nothing in column 'patient'"):
        read(people(keys), unit_column="patient")


def test_a_missing_unit_column_never_falls_back_to_images():
    with pytest.raises(UserError, match=r"no column 'person'.*--unit-column"):
        read(people(["a"]), unit_column="person")


def test_a_column_of_people_is_pointed_out_until_it_is_used():
    for column in ("patient", "Patient ID", "customer_no", "SubjectID", "MRN"):
        assert f"--unit-column {shlex.quote(column)}" in reasons(people(["a", "b"], column=column))
        assert reasons(people(["a", "b"], column=column), unit_column=column) == ""
    for column in ("id", "patient_age", "product_id"):
        assert reasons(people(["a", "b"], column=column)) == ""


@pytest.mark.parametrize("seed", range(2))
def test_a_unit_is_held_out_by_its_own_key_whatever_the_other_rows(seed):
    random = np.random.default_rng(seed)

    def sides(keys):
        parts = hold_out(tiny.records(people(keys), unit_column="patient"), 0.25)
        for part in parts:
            rows = [int(caption.split()[1]) for [caption] in part.captions]
            assert part.unit_keys == [keys[row] for row in rows]
            assert part.image(len(part) - 1).tobytes() == tiny.picture(rows[-1] % len(PNG)).tobytes()
        assert sum(map(len, parts)) == len(keys)
        return [set(part.unit_keys) for part in parts]

    keys = list(map(str, random.integers(300, size=600)))
    kept, held_out = sides(keys)
    assert kept.isdisjoint(held_out) and 0.17 < len(held_out) / len(set(keys)) < 0.33
    others = random.permutation(keys)[:100].tolist()
    assert sides(others) == [kept & set(others), held_out & set(others)]


def test_the_hold_out_is_the_same_in_every_release():
    assert [key for key in map(str, range(20)) if is_held_out(key, 0.25)] == ["1", "5", "7", "13"]


def test_held_out_units_are_never_public_and_never_none(tmp_path):
    for settings in ({"eval_public": True}, {"eval_data": "other.csv"}, {"eval_split": "test"}, {"eval_fraction": 1}):
        with pytest.raises(UserError, match="--eval-fraction"):
            DPConfig(**{"eval_fraction": 0.1} | settings)
    rows = people(["a", "b"])
    for fraction, held_out, phrase in (
        (1e-9, None, "none of"),
        (1 - 1e-9, None, "all of"),
        (0.5, rows, "eval_dataset"),
    ):
        with pytest.raises(UserError, match=phrase):
            load_data(DPConfig(eval_fraction=fraction), rows, held_out, tmp_path)


def test_files_are_compared_by_content_not_by_name(tmp_path):
    for folder, name, seed in (("train", "1.png", 0), ("same name", "1.png", 1), ("same bytes", "2.png", 0)):
        write(tmp_path / folder / name, PNG[seed])
        write(tmp_path / folder / "list.csv", f"image,caption\n{name},a\n")
    assert load_data(DPConfig(eval_public=True), tmp_path / "train", tmp_path / "same name", tmp_path)[1]
    with pytest.raises(UserError, match="an image of the private data"):
        load_data(DPConfig(eval_public=True), tmp_path / "train", tmp_path / "same bytes", tmp_path)


def test_an_unreadable_image_is_listed_first_stays_in_n_and_is_never_replaced(trainer, tmp_path, caplog):
    lines = ["image,caption,patient", "lost.png,x,alone", "cut.png,x,0", ",x,0"]
    for seed in range(5):
        lines.append(f"{write(tmp_path / f'{seed}.png', PNG[seed]).name},thing {seed},{seed}")
    write(tmp_path / "cut.png", PNG[9][:300])
    engine = trainer(train=write(tmp_path / "t.csv", "\n".join(lines)), unit_column="patient", batch_size=6)._engine
    with caplog.at_level(logging.INFO, "dpclip"):
        announce_data(engine.units, engine.method.count, engine.config, engine.world)
    assert "6 units by 'patient'" in caplog.text and "3 of 8 images are unreadable" in caplog.text
    assert "'lost.png', no such file" in caplog.text and "'cut.png', truncated or damaged" in caplog.text
    assert [engine.units.records.image(row) is None for row in range(4)] == [True, True, True, False]
    assert {pair.row for [pair] in engine.units.draw([1] * 40)} == {1, 2, 3}  # no redraw


def test_mostly_unreadable_images_stop_the_run_before_it_spends(trainer, tmp_path):
    images = [PNG[row // 3] if row % 3 == 0 else b"broken %d" % row for row in range(192)]  # a probe sees no fault
    run = trainer(train=Dataset.from_dict({"image": images, "caption": ["a"] * 192}), output=tmp_path / "run")
    with pytest.raises(UserError, match=r"128 of 192 images .* not in a known image format"):
        run.train()
    assert not (tmp_path / "run").exists()


def test_one_persons_files_cannot_take_the_place_of_the_others(trainer, tmp_path):
    write(tmp_path / "data/train/metadata.csv", "image,caption,patient\n0.png,a,p0\n1.png,b,p1\n2.png,c,p2\n")
    for seed in range(3):
        write(tmp_path / f"data/{seed}.png", PNG[seed])
    settings = {"train": tmp_path / "data", "unit_column": "patient", "batch_size": 2}
    write(tmp_path / "data/train/0.png", PNG[0])  # a true copy changes nothing
    before = trainer(**settings)._engine.units.records.image_digests()
    write(tmp_path / "data/train/1.png", PNG[9])
    with pytest.raises(UserError, match=r"train/1\.png' or .*data/1\.png.*--image-root"):
        trainer(**settings)
    assert trainer(image_root=tmp_path / "data", **settings)._engine.units.records.image_digests() == before


def test_one_persons_table_cannot_claim_everyone_elses_images(trainer, tmp_path):
    for seed in range(4):
        write(tmp_path / f"data/{seed}.png", PNG[seed])
        write(tmp_path / f"data/{seed}.json", f'{{"caption": "thing {seed}", "patient": "p{seed}"}}')
    settings = {"train": tmp_path / "data", "unit_column": "patient", "batch_size": 1}
    assert len(trainer(**settings)._engine.units) == 4
    write(tmp_path / "data/x.csv", "image,caption,patient\n" + "".join(f"{seed}.png,mine,X\n" for seed in range(4)))
    with pytest.raises(UserError, match="single unit"):
        trainer(**settings)
