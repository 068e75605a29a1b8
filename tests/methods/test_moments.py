"""The closed form: what it gains, that its maps give its score, and that a run keeps each privacy rule."""

import json
import signal
import tempfile
from itertools import count
from unittest import mock

import pytest
import releases
import tiny
import torch
from datasets import Dataset
from releases import files_in
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers import AutoModel

from dpclip import DPConfig, DPTrainer, Interrupted, UserError
from dpclip.comparison import CompareConfig, compare
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.methods.moments import estimation
from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.methods.moments.estimation import maps_for_both_towers, maps_for_one_tower, released_score, released_tower
from dpclip.methods.moments.pool import Pool
from dpclip.models.loading import load_encoder
from dpclip.privacy import moments
from dpclip.privacy.ledger import Ledger
from dpclip.release.verify import verify

hub = releases.hub  # a fixture
WIDTH, SIDES = 48, ("image", "text")


def made_up_pairs(size, seed):
    """The towers agree on half of what a pair shares, and put the other half along different axes."""
    fixed, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    agreed, *apart = torch.randn(3, 8, WIDTH, generator=fixed, dtype=torch.float64)
    shared = torch.randn(size, 16, generator=own, dtype=torch.float64)
    rows = {}
    for side, axes in zip(SIDES, apart, strict=True):
        mean = 7 * torch.randn(WIDTH, generator=fixed)
        rows[side] = normalize(mean + shared @ torch.cat([agreed, axes]) + 2 * torch.randn(size, WIDTH, generator=own))
    return rows


def fitted(rows, noise, unmapped=None, declared=None, pool=None, seed=2):
    pool = pool or Pool()
    generator, size = torch.Generator().manual_seed(seed), len(rows["image"])
    units = declared or size

    def release(factors):
        total = moments.product_sum([(*factors(rows), torch.arange(size))])
        return (total + noise * torch.randn(total.shape, generator=generator)) / units, noise / units

    towers = {side: released_tower(side, release, pool) for side in SIDES}
    return released_score(towers, 30.0, units, release, pool, unmapped)


def cosines(rows, found):
    image, text = (normalize(rows[side] @ found[side] if side in found else rows[side]) for side in SIDES)
    return image @ text.T


def recall(scores):
    return sum((scores.argmax(axis) == torch.arange(len(scores))).double().mean() for axis in (0, 1)) / 2


@pytest.mark.parametrize("unmapped", [None, "image", "text"])
@pytest.mark.parametrize("declared", [None, 2000, 8000])
def test_it_learns_what_the_towers_disagree_on_even_with_a_wrong_n(unmapped, declared):
    score, hubness = fitted(made_up_pairs(4000, 0), 1.0, unmapped, declared)
    side = "image" if unmapped == "text" else "text"
    found, held_out = (
        maps_for_one_tower(score, side, hubness) if unmapped else maps_for_both_towers(score),
        made_up_pairs(400, 1),
    )
    assert recall(cosines(held_out, found)) > recall(cosines(held_out, {})) + 0.2


def test_the_maps_cosines_follow_the_score():
    (score, _), rows = fitted(made_up_pairs(4000, 0), 1.0), made_up_pairs(200, 1)
    x, y = (rows[side] @ score.axes(side) for side in SIDES)
    bilinear = (x * score.weights) @ y.T
    whole = bilinear - (x.square() @ score.hub_weights)[:, None] / 2 - y.square() @ score.hub_weights / 2
    # A cosine divides by the lengths, which subtracts the squares only near the top of a ranking.
    top = whole > whole.quantile(0.99)
    found = cosines(rows, maps_for_both_towers(score))
    like_whole, like_bilinear = torch.corrcoef(torch.stack([own[top] for own in (found, whole, bilinear)]))[0, 1:]
    assert like_whole > max(0.8, like_bilinear)


@pytest.fixture
def sums(monkeypatch):
    """What each release would be without its noise, and the factors that it was made of."""
    seen, read = [], ClosedForm._read

    def reading(form, factors):
        seen.append({"factors": factors, "pieces": (pieces := list(read(form, factors)))})
        return pieces

    monkeypatch.setattr(ClosedForm, "_read", reading)
    return seen


def person(name, seeds, caption):
    return [
        {"image": {"bytes": tiny.png(tiny.picture(seed)), "path": None}, "caption": text, "who": name}
        for seed in seeds
        for text in (caption, f"thing {seed}")
    ]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_one_more_person_moves_each_release_by_at_most_one(trainer, sums, monkeypatch, family, precision):
    """The second run gets the first one's releases, as the proof by composition has it."""
    others = [row for seed in range(40) for row in person(f"p{seed}x", [seed], "a cat")]
    monkeypatch.setattr("dpclip.methods.moments.closed_form._PAIRS_AT_ONCE", 2 * 16)
    settings = {"method": "moments", "unit_column": "who", "pairs_per_unit": 2, "precision": precision}
    settings |= {"noise_multiplier": 0.02, "declared_units": 40}
    trainer(family, Dataset.from_list(others), **settings).train()
    first, read = list(sums), ClosedForm._read
    earlier = iter(first)
    monkeypatch.setattr(ClosedForm, "_read", lambda form, _: read(form, next(earlier)["factors"]))
    monkeypatch.setattr(estimation, "released_score", lambda *given: (given[3](None), 1 / 0))
    monkeypatch.setattr(estimation, "released_tower", lambda side, release, pool: [release(None) for _ in range(4)])
    with pytest.raises(ZeroDivisionError):
        trainer(family, Dataset.from_list([*person("new", range(100, 105), "x" * 20), *others]), **settings).train()
    assert len(first) == 9 and len(sums) == 18
    for without, with_one in zip(first, sums[9:], strict=True):
        assert (
            1e-3 < (moments.product_sum(with_one["pieces"]) - moments.product_sum(without["pieces"])).norm() <= 1.0001
        )
        their_own = [
            (left[owners > 0], right[owners > 0], owners[owners > 0]) for left, right, owners in with_one["pieces"]
        ]
        assert (moments.product_sum(their_own) - moments.product_sum(without["pieces"])).norm() < 1e-6


@pytest.mark.parametrize("noise", [1e-2, 1.0])  # with both maps, and with one that is shrunk
def test_the_export_follows_from_the_sums_and_the_published_n_alone(trainer, monkeypatch, noise):
    settings = {"method": "moments", "noise_multiplier": noise, "declared_units": 37, "insecure_seed": 0}
    totals, product_sum = [], moments.product_sum
    monkeypatch.setattr(moments, "product_sum", lambda pieces: totals.append(product_sum(pieces)) or totals[-1].clone())
    first = trainer("clip", tiny.dataset(32), **settings).train().model_folder
    monkeypatch.setattr(moments, "product_sum", lambda pieces: totals.pop(0))
    second = trainer("clip", tiny.dataset(45, start=100), **settings).train().model_folder
    assert not totals and files_in(first) == files_in(second)


def test_an_images_texts_are_those_of_its_own_unit(trainer):
    rows = [*person("a1", [0, 1], "shared"), *person("b2", [0], "of another")]
    units = trainer(
        train=Dataset.from_list(rows), unit_column="who", accept=["shared-image"], method="moments"
    )._engine.units
    pair = next(pair for pair in units.all_pairs(0) if pair.row == 0)
    assert sorted(units.texts_of_image(pair, 8)) == ["shared", "thing 0"] and len(units.texts_of_image(pair, 1)) == 1


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_export_is_a_stock_model_that_gains_and_verifies(trainer, models, family):
    data, settings = tiny.dataset(256), {"label_column": "colour", "templates": ["{}"], "noise_multiplier": 1e-2}
    run = trainer(family, data, tiny.dataset(32, start=300), method="moments", **settings)
    result = run.train()
    verify(result.model_folder)
    assert result.tuned["acc1"] > result.base["acc1"] + 0.2
    encoder, base = tiny.load(result.model_folder), AutoModel.from_pretrained(models[family]).state_dict()
    changed = {name for name, tensor in encoder.model.state_dict().items() if not torch.equal(tensor, base[name])}
    assert {name.rpartition(".")[0] for name in changed} - {""} == set(encoder.family.projections.values())
    assert [path.name for path in run._folder.private.iterdir() if path.name.startswith(("tmp", "cache"))] == []


def test_the_card_names_each_release_and_clips_logits_keep_their_spread(trainer, models, rows):
    result = trainer("clip", method="moments", noise_multiplier=1e-2, blend="auto").train()
    card = (result.model_folder / "README.md").read_text()
    names = ["Mean of the image", "Fine covariance of the text", "Products of image and", "Scores that chose the blend"]
    assert [name for name in names if f"**{name}" not in card] == [] and "Another release" not in card
    result = trainer("clip", method="moments", noise_multiplier=1e-2).train()
    encoders = map(tiny.load, (models["clip"], result.model_folder))
    before, after = (own.model(**tiny.model_inputs(own, rows[:])).logits_per_image.std().item() for own in encoders)
    fit = result.privacy["calibration"]
    assert after / before == pytest.approx(1, abs=0.25) and fit["bias"] is None and fit["scale"] != fit["scale_before"]


@pytest.mark.parametrize(("freeze", "mapped"), [("image", "text"), ("text", "image")])
def test_a_frozen_tower_keeps_its_embeddings(trainer, models, freeze, mapped):
    base = AutoModel.from_pretrained(models["clip"])
    run = trainer("clip", method="moments", noise_multiplier=1e-2, freeze=freeze)
    run.train()
    names = tiny.load(models["clip"]).family.projections
    same = {
        side: torch.equal(*(own.get_submodule(name).weight for own in (base, run.model)))
        for side, name in names.items()
    }
    assert same == {freeze: True, mapped: False}


def test_freezing_an_image_tower_that_would_get_a_map_halves_the_text_map(trainer, models, monkeypatch):
    def tripling(score, side, hubness):
        return {side: 3 * torch.eye(len(hubness), dtype=torch.float64)}

    monkeypatch.setattr(estimation, "maps_for_one_tower", tripling)
    for family, times in (("clip", 2), ("siglip", 3)):
        (run := trainer(family, method="moments", noise_multiplier=1e-2, freeze="image")).train()
        base = tiny.load(models[family])
        before, after = (own.get_submodule(base.family.projections["text"]).weight for own in (base.model, run.model))
        torch.testing.assert_close(after, times * before)


def test_the_model_stays_nearer_the_base_as_the_noise_grows(trainer, models):
    base, moves = AutoModel.from_pretrained(models["clip"]).text_projection.weight, []
    for noise in (0.1, 1.0, 100.0):
        (run := trainer("clip", method="moments", noise_multiplier=noise, insecure_seed=0)).train()
        moves.append(((run.model.text_projection.weight - base).norm() / base.norm()).item())
    assert moves[0] > 10 * moves[1] > 100 * moves[2] and moves[2] < 1e-4


def test_embeddings_wait_in_the_private_folder_and_unusable_pairs_are_dropped(trainer, rows):
    broken = [{"image": {"bytes": b"broken", "path": None}, "caption": "a"}, rows.data.to_pylist()[0] | {"caption": ""}]
    data = Dataset.from_list([*tiny.dataset(20, start=50).data.to_pylist(), *broken])
    run = trainer("clip", data, method="moments", noise_multiplier=1e-2)
    with mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        run.train()
    assert [call.kwargs.get("dir") for call in opened.call_args_list] == [run._folder.private]
    log = json.loads(run._folder.steps.read_text())
    assert (log["pairs"], log["dropped_pairs"]) == (21, 1)


def crash(trainer, monkeypatch, folder, owner, name, call=1):
    """Starts a run that dies in that call of a function, and gives its settings."""
    settings = {"family": "clip", "method": "moments", "noise_multiplier": 1e-2, "output": folder, "resume": True}
    function, calls = getattr(owner, name), count(1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, name, lambda *given: 1 / 0 if next(calls) == call else function(*given))
        trainer(**settings).train()
    return settings


@pytest.mark.parametrize(
    ("place", "charged"),
    [((ClosedForm, "_write"), 0), ((moments, "product_sum", 6), 5), ((estimation, "maps_for_both_towers"), 9)],
)
def test_a_crash_costs_nothing_and_repeats_no_release(trainer, tmp_path, monkeypatch, place, charged):
    settings, file = crash(trainer, monkeypatch, tmp_path / "run", *place), tmp_path / "run/private/sketch.safetensors"
    earlier = load_file(file) if charged else {}
    assert len(Ledger(tmp_path / "run/private/ledger.json", resume=True).events) == len(earlier) == charged
    result = trainer(**settings).train()
    assert result.steps_lost == 0 and len(result.privacy["events"]) == 9 and "calibration" in result.privacy
    assert all(torch.equal(load_file(file)[name], value) for name, value in earlier.items())


def test_a_release_that_was_lost_is_not_repeated(trainer, tmp_path, monkeypatch):
    settings = crash(trainer, monkeypatch, tmp_path / "run", SketchFile, "save", 3)
    with pytest.raises(UserError, match="does not repeat"):
        trainer(**settings).train()
    assert len(Ledger(tmp_path / "run/private/ledger.json", resume=True).events) == 3


def test_a_restored_ledger_is_charged_again_and_its_events_keep_their_names(trainer, tmp_path, monkeypatch):
    ledger = tmp_path / "run/private/ledger.json"
    crash(trainer, monkeypatch, tmp_path / "run", ClosedForm, "_write")
    empty = ledger.read_bytes()
    settings = crash(trainer, monkeypatch, tmp_path / "run", estimation, "maps_for_both_towers")
    ledger.write_bytes(empty)
    restored, plain = trainer(**settings).train(), trainer(**settings | {"output": tmp_path / "other"}).train()
    cards = [(own.model_folder / "README.md").read_text().splitlines() for own in (restored, plain)]
    first, second = ({line for line in card if "noise multiplier " in line} for card in cards)
    assert first == second and len(first) == 10 and not any("Poisson" in line for line in first)


def test_a_signal_or_a_full_disk_after_the_charge_loses_nothing(trainer, tmp_path, monkeypatch):
    settings = {"family": "clip", "method": "moments", "noise_multiplier": 1e-2, "insecure_seed": 0}
    (whole := trainer(**settings)).train()
    solve = maps_for_both_towers
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            estimation, "maps_for_both_towers", lambda score: (signal.raise_signal(signal.SIGTERM), solve(score))[1]
        )
        patch.setattr("dpclip.training.export.add_own", mock.Mock(side_effect=OSError("No space left")))
        trainer(output=tmp_path / "run", **settings).train()
    (resumed := trainer(output=tmp_path / "run", resume=True, **settings)).train()
    assert torch.equal(whole.model.text_projection.weight, resumed.model.text_projection.weight)


@pytest.mark.parametrize("noise", [0, 3e-4])
@pytest.mark.parametrize("caption", ["", "the same"])
def test_data_with_nothing_to_learn_still_ends_in_a_model(trainer, rows, caption, noise):
    data = rows.remove_columns("caption").add_column("caption", [caption] * len(rows))
    run = trainer("clip", data, method="moments", noise_multiplier=noise, accept=["no-text", "collapsed-model"])
    assert run.train().model_folder.is_dir()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 3}, "no --steps"),
        ({"learning_rate": 0.1}, "no --learning-rate"),
        ({"clip_norm": 1.0}, "no --clip-norm"),
        ({"tune": "lora"}, "head alone"),
        ({"negatives": "sketch"}, "for --method anchored"),
        ({"selective_release": True}, "not moments"),
        ({"family": "siglip", "freeze": "text"}, "nothing to train"),
    ],
)
def test_settings_that_it_would_ignore_are_refused(trainer, settings, message):
    with pytest.raises(UserError, match=message):
        trainer(method="moments", **settings)


def test_an_account_pays_for_it_and_a_sweep_can_try_it(done, cli, models, parquet, tmp_path):
    done("account", "open", tmp_path / "account", "--epsilon", 8)
    flags = ["--model", models["clip"], "--data", parquet, "--account", tmp_path / "account", "--share", 0.5]
    shared = {"model": models["clip"], "data": parquet, "account": tmp_path / "account", "share": 0.5}
    sweep = compare(CompareConfig(methods=["moments", "gcl"], steps=2, output=tmp_path / "sweep", **shared))
    assert sweep.runs[0]["flags"] == "--method moments --tune head" and sweep.runs[0]["score"] is not None
    assert done("train", *flags, "--output", tmp_path / "run")["method"] == "moments"
    assert done("verify", tmp_path / "run/model")["epsilon"] == 8
    assert cli("train", *flags, "--output", tmp_path / "again")[0] == 2


def test_it_is_audited_with_mismatched_pairs(done, cli, models, tmp_path):
    tiny.dataset(200).to_parquet(tmp_path / "data.parquet")
    flags = ["audit", "--model", models["siglip"], "--data", tmp_path / "data.parquet", "--method", "moments"]
    flags += ["--insecure-seed", 0]
    assert "--canary pair" in cli(*flags, "--epsilon", 1, "--output", tmp_path / "a")[2]
    found = done(*flags, "--canary", "pair", "--epsilon", 1, "--output", tmp_path / "b")
    assert found["epsilon_lower_bound"] <= found["epsilon"] <= 1 and len(found["events"]) == 9


@pytest.mark.parametrize("unmapped", [None, "image"])
def test_twelve_pooled_runs_gain_about_what_one_with_their_joint_signal_does(unmapped):
    def recall_of(score, hubness):
        maps = maps_for_one_tower(score, "text", hubness) if unmapped else maps_for_both_towers(score)
        return recall(cosines(made_up_pairs(800, 99), maps))

    pool = Pool()
    first, *_, last = (recall_of(*fitted(made_up_pairs(500, n), 6.0, unmapped, pool=pool, seed=n)) for n in range(12))
    joint = recall_of(*fitted(made_up_pairs(6000, 0), 6.0 * 12**0.5, unmapped))
    assert last - first > 0.7 * (joint - first) > 0.03


@pytest.mark.parametrize(("family", "blend"), [("clip", None), ("clip", 0.5), ("siglip", None)])
def test_a_continued_run_undoes_the_earlier_maps_and_solves_anew(models, hub, rows, done, tmp_path, family, blend):
    """With next to no noise and the same data, solving anew gives the same model. A second closed form would not."""

    def train(name, base, **settings):
        settings |= {"method": "moments", "noise_multiplier": 1e-7, "declared_units": 200, "unit_column": "caption"}
        return DPTrainer(None, DPConfig(model=str(base), output=tmp_path / name, **settings), many).train().model_folder

    def similarities(folder):
        encoder = load_encoder(str(folder))
        inputs = encoder.image_inputs(rows[:]["image"]), encoder.text_inputs(rows[:]["caption"])
        with torch.no_grad():
            image, text = (normalize(encoder.embed(side, own)) for side, own in zip(SIDES, inputs, strict=True))
        return image @ text.T

    many = tiny.dataset(200)
    base = first = train("first", models[family])
    if blend:
        done("export", first.parent, "--blend", blend, "--output", base := tmp_path / "blend")
    elif family == "siglip":
        done("push", first, "--repo", base := "owner/model")
    second = train("second", base)
    assert "pooled_moments.safetensors" in verify(second).record["files"]
    moved = (similarities(first) - similarities(models[family])).std()
    assert (similarities(second) - similarities(first)).std() < 0.05 * moved
    assert (similarities(train("third", second)) - similarities(first)).std() < 0.05 * moved
    (first / "pooled_moments.safetensors").unlink()
    assert (similarities(train("unpooled", first)) - similarities(first)).std() > 0.1 * moved


def test_a_pool_is_kept_and_continued_only_on_one_data_set(trainer, rows, refusing_small_data, tmp_path):
    def build(base, **settings):
        return DPTrainer(base, DPConfig(output=tmp_path / "next", epsilon=1, **settings), rows)

    assert not (trainer(method="moments").train().model_folder / "pooled_moments.safetensors").exists()
    first = trainer("clip", method="moments", unit_column="caption").train().model_folder
    assert build(first, unit_column="caption")  # however weak, it adds to the pool
    with pytest.raises(UserError, match="too few to gain"):
        build(first, unit_column="caption", freeze="image")
    (first / "pooled_moments.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"Cannot read .*pooled_moments"):
        build(first, unit_column="caption")
