"""`--private-scores` and `--blend`."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from datasets import concatenate_datasets
from google_accountant import google_epsilon
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel
from releases import card_of, forge, record_of, refusal, rewrite, train_on
from safetensors.torch import load_file
from transformers import AutoModel

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation import scorer
from dpclip.evaluation.private import ScoredUnits
from dpclip.privacy.events import event_from_json
from dpclip.privacy.randomness import RandomStream
from dpclip.release.verify import verify
from dpclip.utils.processes import World

SCORED = {"private_scores": True, "epsilon": 3, "noise_multiplier": None}
LABELS = tuple(tiny.COLOURS)


@pytest.fixture(scope="module")
def held_out():
    return tiny.dataset(40, start=100)


def weights(folder):
    return load_file(folder / "model.safetensors")


def epsilon_of(events):
    return google_epsilon(list(map(event_from_json, events)), 1e-5)


@pytest.mark.parametrize("blend", [None, "auto"])
def test_held_out_scores_share_one_budget_beside_the_runs(trainer, cli, held_out, blend):
    result = trainer(held_out=held_out, blend=blend, declared_units=None, labels=LABELS, **SCORED).train()
    privacy, card = record_of(result.model_folder), ModelCard.load(result.model_folder / "README.md")
    assert 2.9 < result.epsilon <= 3 and len(privacy["events"]) == 1
    assert len(privacy["held_out_events"]) == 2 + bool(blend) and 2.9 < epsilon_of(privacy["held_out_events"]) <= 3
    scores = privacy["scores"]
    assert scores == result.private_scores and scores["noisy"] and {"mean_recall@1", "acc1"} < set(scores["base"])
    assert all(low <= scores["tuned"][name] <= high for name, (low, high) in scores["intervals"]["tuned"].items())
    indexed = {row.metric_type: row for row in card.data.eval_results}
    assert indexed["acc1"].metric_value == round(scores["tuned"]["acc1"], 4) and "noisy" in indexed["acc1"].metric_name
    assert "These scores are noisy" in card.text and "The card has these instead" in str(result)
    assert cli("verify", result.model_folder)[0] == 0


def test_with_little_noise_the_scores_are_the_exact_ones(trainer, held_out):
    settings = {"tune": "head", "steps": 8, "learning_rate": 0.02, "noise_multiplier": 0.002, "batch_size": 32}
    settings |= {"insecure_seed": 0}  # or the two models may tie by chance
    result = trainer("clip", held_out=held_out, private_scores=True, labels=LABELS, **settings).train()
    noisy = result.private_scores
    assert noisy["n"] == {"retrieval": 40, "zeroshot": 40} and noisy["gallery_size"] == 40
    assert result.base["acc1"] != result.tuned["acc1"]
    for stage, exact in (("base", result.base), ("tuned", result.tuned)):
        assert noisy[stage]["acc1"] == pytest.approx(exact["acc1"], abs=0.005)
        assert noisy[stage]["text_retrieval_recall@1"] > exact["text_retrieval_recall@1"] - 0.005


def test_verify_and_descendants_account_for_the_scores(trainer, cli, rows, held_out, tmp_path):
    folder = trainer(held_out=held_out, **SCORED).train().model_folder
    child = train_on(folder, rows, tmp_path / "child", eval_fraction=0.3, declared_units=20, **SCORED).train()
    first, second = child.privacy["runs"]
    assert child.epsilon >= epsilon_of(first["held_out_events"] + second["held_out_events"]) > 4
    verify(child.model_folder)
    weakened, stripped = (shutil.copytree(folder, tmp_path / name) for name in ("weakened", "stripped"))
    forge(weakened, str(record_of(folder)["scores"]["event"]["noise_multiplier"]), "0.3")
    assert "but its events give ε" in refusal(cli("verify", weakened))
    rewrite(stripped, held_out_events=[])
    assert "noisy scores are not among its events" in refusal(cli("verify", stripped))


def test_a_unit_on_both_sides_is_not_scored(rows, held_out):
    both = tiny.records(concatenate_datasets([held_out, rows.select(range(5))]))
    assert len(ScoredUnits.held_out(both, ["retrieval"], tiny.records(rows))) == 40
    people = [
        part.add_column("person", [n + start for n in range(len(part))]) for part, start in ((rows, 0), (held_out, 30))
    ]
    training, scored = (tiny.records(part, unit_column="person") for part in people)
    assert len(ScoredUnits.held_out(scored, ["retrieval"], training)) == 38


def folder_of(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.picture(seed).save(root / name)
    return root


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ("test/a/0.txt", {}, "Only some rows have"),
        ("val/a/x.png", {}, "a single unit"),
        (None, {"eval_data": "data/train"}, "Every held-out unit is trained on too"),
    ],
)
def test_no_unit_decides_what_is_scored_and_no_copy_is_scored(trainer, tmp_path, monkeypatch, extra, settings, message):
    monkeypatch.chdir(tmp_path)
    names = [f"{split}/{label}/{n}.png" for split in ("train", "test") for label in "ab" for n in range(8)]
    data = folder_of(Path("data"), names + [extra] * str(extra).endswith(".png"))
    if str(extra).endswith(".txt"):
        (data / extra).write_text("a caption")
    with pytest.raises(UserError, match=message):
        trainer(train=data, label_column="label", labels=("a", "b"), **SCORED, **settings)


def test_a_unit_brings_one_pair_and_a_limit_goes_by_its_key():
    def chosen(seeds, limit=None):
        records = tiny.records(tiny.coco_rows(seeds))
        sample = ScoredUnits(records, ["retrieval"]).draw(["retrieval"], 40, limit, RandomStream("test"))
        return sorted(records.unit_keys[row] for row, _ in sample.drawn["retrieval"])

    assert chosen(range(40)) == sorted(map(str, range(40)))
    some = chosen(range(40), 20)
    assert 10 < len(some) < 30 and [key for key in chosen(range(40, -1, -1), 20) if key != "40"] == some


@pytest.mark.parametrize(("family", "tune"), [("clip", "lora+head"), ("clip", "full"), ("siglip", "head")])
def test_an_embedding_has_the_same_bits_in_any_company(models, rows, family, tune):
    engine = tiny.engine(models[family], rows, tune=tune, micro_batch_size=8)
    long = rows.select([0]).map(lambda row: {"caption": "a very long caption " * 9})

    def embedded(data):
        embedder = Embedder(engine.tuning, World(engine.world.device), 8, engine.config, batch_invariant=True)
        sample = ScoredUnits(tiny.records(data), ["retrieval"]).draw(["retrieval"], 9, None, RandomStream("test"))
        return torch.cat(sample.embed(embedder)["retrieval"], 1)

    whole = embedded(concatenate_datasets([long, rows.select(range(1, 19))]))
    assert torch.equal(whole[3:5], embedded(rows.select([3, 4])))
    assert torch.equal(whole[5:16], embedded(rows.select(range(5, 16))))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"held_out": None}, "needs held-out data"),
        ({"held_out": None, "private_scores": False, "blend": "auto", "eval_public": True}, "needs held-out data"),
        ({"eval_public": True}, "need no noise"),
        ({"method": "nonprivate"}, "no guarantee"),
        ({"unit_column": "person"}, "Private scores need each row's unit"),
        ({"blend": 1.5}, "auto, or a number from 0 to 1"),
        ({"blend": "best"}, "auto, or a number from 0 to 1"),
        ({"blend": "nan"}, "auto, or a number from 0 to 1"),
    ],
)
def test_refusals(trainer, rows, held_out, tmp_path, settings, message):
    train = rows.add_column("person", range(32)) if "unit_column" in settings else rows
    given = {"train": train, "held_out": held_out, "output": tmp_path / "run"}
    with pytest.raises(UserError, match=message):
        trainer(**given | SCORED | settings)
    assert not (tmp_path / "run").exists()


def test_disjoint_units_does_not_speak_for_other_evaluation_data(trainer, parquet):
    with pytest.raises(UserError, match="--eval-fraction"):
        trainer(eval_data=parquet / "validation.parquet", disjoint_units=True, **SCORED)


def test_a_resumed_run_releases_no_score_twice(trainer, cli, models, held_out, tmp_path, monkeypatch):
    settings = SCORED | {"output": tmp_path / "run", "held_out": held_out, "blend": "auto", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dpclip.runs.job.export", lambda *_: 1 / 0)
        trainer(**settings).train()
    stages = json.loads((tmp_path / "run/private/scores.json").read_text())["stages"]
    copies = {
        name: shutil.copytree(tmp_path / "run", tmp_path / name[:4]) for name in ("scores.json", "held-out-ledger.json")
    }
    for name, folder in copies.items():
        (folder / "private" / name).unlink()
    early = ["--model", models["siglip"], "--output", tmp_path / "early"]
    assert cli("export", copies["held-out-ledger.json"], *early)[0] == 0
    assert record_of(tmp_path / "early")["held_out_events"] == stages["events"]
    for folder in (tmp_path / "run", *copies.values()):
        privacy, is_lost = trainer(**settings | {"output": folder}).train().privacy, folder == copies["scores.json"]
        assert len(privacy["held_out_events"]) == 3 and privacy["epsilon"] <= 3
        expected = (None, 1) if is_lost else (stages["scores"], stages["choice"])
        assert (record_of(folder / "model")["scores"], privacy["blend"]) == expected


@pytest.mark.parametrize("is_older", [False, True])
def test_deleting_the_scores_and_their_ledger_frees_nothing(trainer, held_out, tmp_path, is_older):
    settings, private = SCORED | {"output": tmp_path / "run", "held_out": held_out}, tmp_path / "run/private"
    first = trainer(**settings).train()
    shutil.rmtree(first.model_folder)
    for name in ("held-out-ledger.json", "scores.json", *["result.json"] * (not is_older)):
        (private / name).unlink()
    if is_older:  # its own ledger did not record them
        stored = json.loads((private / "ledger.json").read_text())
        stored.pop("held_out", None)
        (private / "ledger.json").write_text(json.dumps(stored | {"format_version": 2}))
    again = trainer(resume=True, **settings).train()
    assert again.private_scores is None and again.privacy["held_out_events"] == first.privacy["held_out_events"]
    assert verify(again.model_folder).record["epsilon"] == first.epsilon


@pytest.mark.parametrize(
    ("family", "tune"), [("clip", "lora"), ("siglip", "head"), ("clip", "lora+head"), ("siglip", "full")]
)
def test_a_blend_is_between_the_base_and_the_tuned_weights(trainer, cli, models, rows, tmp_path, family, tune):
    run = trainer(family, tune=tune, blend=0.25, steps=3, learning_rate=0.02, output=tmp_path / "run")
    folder = run.train().model_folder
    for name, flags in (("whole", ["--blend", 1]), ("again", [])):
        assert cli("export", tmp_path / "run", "--model", models[family], "--output", tmp_path / name, *flags)[0] == 0

    def flat(model):  # a refit is made for each blend, and an adapter lacks it
        is_refitted = (family, tune) == ("siglip", "head")
        return tiny.flat(x for name, x in model.named_parameters() if not (is_refitted and name.startswith("logit_")))

    base, tuned, blended = (flat(AutoModel.from_pretrained(x)) for x in (models[family], tmp_path / "whole", folder))
    assert (tuned - base).norm() > 0.01 and torch.allclose(blended, base + 0.25 * (tuned - base), atol=1e-6)
    assert all(torch.equal(tensor, weights(tmp_path / "again")[name]) for name, tensor in weights(folder).items())
    assert record_of(folder)["blend"] == 0.25 and "| 0.25 |" in card_of(folder)
    if tune != "full":
        merged = PeftModel.from_pretrained(
            AutoModel.from_pretrained(models[family]), folder / "adapter"
        ).merge_and_unload()
        assert torch.allclose(flat(merged), blended, atol=1e-6)
    again = DPTrainer(models[family], replace(run.args, resume=True), rows)
    again.train()
    exported = tiny.flat(AutoModel.from_pretrained(folder).parameters())
    assert torch.allclose(tiny.flat(again.model.parameters()), exported, atol=1e-6)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_cannot_be_blended_is_refused(models, rows, tmp_path, options):
    config, adapter = DPConfig(output=tmp_path, epsilon=1, blend=0.5), LoraConfig(target_modules=["q_proj"], **options)
    with pytest.raises(UserError, match="Drop --blend"):
        DPTrainer(models["clip"], config, rows, peft_config=copy.deepcopy(adapter))


@pytest.mark.parametrize("where", ["training units", "held-out units", "public data"])
def test_auto_keeps_what_helps_and_drops_what_harms(trainer, held_out, where, tmp_path):
    settings = {"tune": "head", "label_column": "colour", "batch_size": 32, "steps": 10, "noise_multiplier": 0.01}
    settings |= {"labels": LABELS, "insecure_seed": 0}
    settings |= {"blend": "auto", "private_scores": where == "held-out units", "eval_public": where == "public data"}
    good = trainer("clip", held_out=held_out, learning_rate=0.05, **settings).train()
    assert good.privacy["blend"] > 0 and good.tuned["acc1"] > good.base["acc1"] + 0.2
    assert len(good.privacy["events"]) == 1 + (where == "training units")
    assert len(good.privacy.get("held_out_events", [])) == 3 * (where == "held-out units")
    swapped = tiny.dataset(32).map(lambda row: {"colour": (row["colour"] + 1) % 4})
    settings |= {
        "output": tmp_path / "bad",
        "declared_units": 32,
        "learning_rate": 0.05 if where != "training units" else 5,
    }
    data = tiny.dataset(32) if where == "training units" else swapped
    bad = DPTrainer(good.model_folder, DPConfig(**settings), data, held_out).train()
    assert bad.privacy["blend"] < 1 and bad.tuned["acc1"] >= bad.base["acc1"] - 0.03


def test_a_choice_by_the_classes_needs_public_ones(trainer):
    with pytest.raises(UserError, match=r"--labels.*class-names"):
        trainer(blend="auto", label_column="colour")
    trainer(blend="auto", label_column="colour", labels=LABELS)


def test_a_choice_on_training_units_is_within_the_runs_epsilon(trainer, monkeypatch):
    used, release = [], scorer.release_scores
    monkeypatch.setattr(scorer, "release_scores", lambda *given: used.append(given[2].to_json()) or release(*given))
    result = trainer(blend="auto", epsilon=3, noise_multiplier=None, method="anchored").train()
    assert used == result.privacy["events"][-1:] and 2.95 < epsilon_of(result.privacy["events"]) <= result.epsilon <= 3
    assert record_of(result.model_folder)["scores"] is None
