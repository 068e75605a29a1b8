"""Whether the gain is real, who got worse, what was forgotten, and the scores that could mislead."""

import json
import shutil

import pytest
import tiny
from datasets import ClassLabel, List
from huggingface_hub import ModelCard
from releases import card_of, record_of, refusal

from dpclip import UserError
from dpclip.data.labels import read_lines, read_templates
from dpclip.evaluation.assessment import verdict
from dpclip.release.verify import verify

HOSTILE = "<script>alert(1)</script>\x1b[2J"
LEARNS = {"tune": "head", "method": "nonprivate", "noise_multiplier": None, "declared_units": None}


@pytest.fixture
def scored(cli, models):
    def run(task, *flags):
        status, out, err = cli("eval", task, *["--model", models["clip"]] * ("--run" not in flags), *flags, "--json")
        assert status == 0, err
        return json.loads(out) | {"stderr": err}

    return run


@pytest.fixture
def saved(tmp_path):
    def save(rows, name="rows.parquet"):
        rows.to_parquet(tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("task", ["retrieval", "zeroshot", "probe"])
def test_a_model_differs_from_itself_by_exactly_zero(scored, models, parquet, task):
    found = scored(task, "--data", parquet, "--baseline", models["clip"])
    names = {name for name, value in found["metrics"].items() if value is not None}
    assert found["n"] == 12 and found["baseline"] == found["metrics"] and found["verdict"] == "same"
    assert found["difference"] == dict.fromkeys(names, {"value": 0, "low": 0, "high": 0})  # noqa: RUF024
    assert all(low <= found["metrics"][name] <= high > low for name, (low, high) in found["intervals"].items())
    assert set(found["intervals"]) == set(found["queries"]) == names


def test_the_images_of_one_person_are_resampled_together(scored, saved):
    rows = tiny.dataset(48)
    data = saved(rows.add_column("person", [label * 2 + row // 24 for row, label in enumerate(rows["colour"])]))
    apart, together = scored("zeroshot", "--data", data), scored("zeroshot", "--data", data, "--unit-column", "person")
    assert (apart["units"], together["units"], together["n"]) == (48, 8, 48)
    widths = [found["intervals"]["acc1"][1] - found["intervals"]["acc1"][0] for found in (apart, together)]
    assert widths[1] > 1.5 * widths[0]


def test_groups_and_classes_add_up_and_come_worst_first(scored, cli, models, saved):
    data = saved(tiny.dataset(40).add_column("site", [HOSTILE, "b", "b", None, "c"] * 8))
    flags = ["--data", data, "--baseline", models["siglip"], "--by", "site"]
    for task, key, metric in (("retrieval", "groups", "text_retrieval_recall@5"), ("zeroshot", "classes", "acc1")):
        found = scored(task, *flags)
        parts = found[key].values()
        assert sum(part["n"] * part["metrics"][metric] for part in parts) == pytest.approx(
            40 * found["metrics"][metric]
        )
        changes = [part["main"]["difference"]["value"] for part in parts]
        assert changes == sorted(changes) and len(changes) == 4
    assert {name: own["n"] for name, own in found["groups"].items()} == {HOSTILE: 8, "b": 16, "(blank)": 8, "c": 8}
    assert sum(given.get(name, 0) for name, given in found["confusion"].items()) == round(40 * found["metrics"]["acc1"])
    assert "\x1b" not in cli("eval", "zeroshot", "--model", models["clip"], *flags)[1]
    for extra, message in (
        (["--by", "nowhere"], "no column"),
        (["--by", "image"], "group by"),
        (["--epsilon", 1], "exact"),
    ):
        assert message in refusal(cli("eval", "retrieval", "--model", models["clip"], *flags, *extra))


def test_training_ends_with_a_verdict_and_reports_groups_and_the_public_set(trainer, saved):
    held_out = tiny.dataset(60, start=100).add_column("site", [HOSTILE, "PLANTED"] * 30)
    settings = {"label_column": "colour", "steps": 10, "learning_rate": 0.05, "by": "site", "eval_public": True}
    result = trainer("clip", held_out=held_out, public_eval_data=saved(tiny.dataset(9, start=300)), **LEARNS | settings)
    result = result.train()
    assert str(result).splitlines()[-1].startswith("The tuned model is better than the base model, with +")
    page = (result.model_folder.parent / "private/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    assert page.count('<td class="good">') > 1 and '<td class="good">' in page.partition("Groups by site")[2]
    assert all(title in page for title in ("Groups by site", "Zero-shot by class", "confuses", "What it forgot"))
    record, card = record_of(result.model_folder), card_of(result.model_folder)
    assert record["public_set_scores"]["tuned"] == result.public_set["metrics"] and record["scores"]["n"] == 60
    assert "what tuning forgot" in card and "PLANTED" not in card + json.dumps(record) and "rows.parquet" not in card
    assert len({row.dataset_type for row in ModelCard(card).data.eval_results}) == 2


def test_the_public_set_alone_is_published_and_must_be_public(trainer, cli, rows, saved):
    folder = trainer(held_out=tiny.dataset(5, start=100), public_eval_data=saved(tiny.dataset(9, start=300))).train()
    assert "too few held-out units (5)" in str(folder).splitlines()[-1]
    assert record_of(folder.model_folder)["scores"] is None and verify(folder.model_folder).record["public_set_scores"]
    for private in (rows, tiny.dataset(5, start=100)):
        with pytest.raises(UserError, match="--public-eval-data is for public data"):
            trainer(held_out=tiny.dataset(5, start=100), public_eval_data=saved(private, "private.parquet"))


def test_the_verdict_says_worse_and_names_a_loss_beside_a_gain():
    up, down = {"value": 0.1, "low": 0.05, "high": 0.15}, {"value": -0.1, "low": -0.15, "high": -0.05}
    found = {"verdict": "better", "main": {"metric": "m", "difference": up}, "difference": {"acc1": down}}
    assert "is better" in verdict(found) and "but it has -10.0 points of acc1" in verdict(found)
    assert "is worse" in verdict(found | {"verdict": "worse"})


def test_a_run_is_scored_on_its_own_held_out_units(cli, scored, models, saved, tmp_path):
    data, run = saved(tiny.dataset(40).rename_column("caption", "words")), tmp_path / "run"
    flags = ["--data", data, "--caption-column", "words"]
    training = ["--eval-fraction", 0.3, "--noise-multiplier", 1, "--declared-units", 28, "--steps", 2, "--output", run]
    trained = json.loads(cli("train", "--model", models["clip"], *flags, *training, "--json")[1])
    assert scored("retrieval", *flags, "--model", run / "model")["n"] == trained["assessment"]["n"]
    copy = scored("retrieval", *flags, "--model", shutil.copytree(run / "model", tmp_path / "far/copy"))
    assert "If the model was trained on these rows" in copy["stderr"] and copy["trained_on"] is None
    found = scored("retrieval", "--run", run)
    assert "trained on these" not in found["stderr"] and found["n"] == trained["assessment"]["n"] < 20
    assert found["metrics"].items() <= trained["tuned"].items() and found["baseline"].items() <= trained["base"].items()
    moved = data.rename(tmp_path / "moved.parquet")
    assert "no file or folder" in refusal(cli("eval", "retrieval", "--run", run))
    assert scored("retrieval", "--run", run, "--data", moved, "--by", "colour")["metrics"] == found["metrics"]
    assert "other training units" in refusal(
        cli("eval", "retrieval", "--run", run, "--data", moved, "--unit-column", "words")
    )
    assert "no run at" in refusal(cli("eval", "retrieval", "--run", run / "model"))


def test_rows_whose_label_matches_no_class_are_reported(scored, saved, tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    data = saved(tiny.dataset(8).add_column("kind", ["cat", "dog", "Cat", None] * 2))
    found = scored("zeroshot", "--data", data, "--label-column", "kind", "--labels", tmp_path / "labels.txt")
    assert (found["n"], found["left_out"]) == (4, 4) and "4 of 8 rows" in found["stderr"] and "'Cat'" in found["stderr"]


@pytest.mark.parametrize("tune", ["head", "full"])
def test_the_base_is_scored_at_its_own_size_too(trainer, scored, models, saved, tune):
    size, held_out = 8, saved(tiny.dataset(60, start=100))
    own = scored("retrieval", "--data", held_out)["metrics"]
    result = trainer(
        "clip", eval_data=held_out, image_size=size, tune=tune, learning_rate=0.05, eval_public=True
    ).train()
    assert (
        own.items() <= result.assessment["baseline_at_own_size"]["metrics"].items()
        and not own.items() <= result.base.items()
    )
    assert "own image size" in str(result).splitlines()[-1] and "base at its own size" in card_of(result.model_folder)
    found = scored("retrieval", "--data", held_out, "--baseline", models["clip"], "--image-size", size)
    assert found["baseline_at_own_size"]["metrics"] == own != found["baseline"]


def test_several_labels_get_auroc_and_average_precision_in_any_spelling(scored, saved, tmp_path):
    names, rows = ["red", "round", "big"], tiny.dataset(24)
    sets = [[label for label in range(3) if row >> label & 1] for row in range(24)]
    texts = [[names[label] for label in own] for own in sets]
    (tmp_path / "labels.json").write_text(json.dumps(names))
    columns = [
        texts,
        list(map(str, texts)),
        ["|".join(own) or "none" for own in texts],
        [", ".join(x) or "-" for x in texts],
    ]
    tables = [rows.add_column("tags", sets).cast_column("tags", List(ClassLabel(names=names)))]
    flags = ["--label-column", "tags", "--labels", tmp_path / "labels.json"]
    first, *others = (
        scored("zeroshot", "--data", saved(table), *flags)
        for table in tables + [rows.add_column("tags", column) for column in columns]
    )
    assert set(first["metrics"]) == {"mean_average_precision", "mean_auroc"} and first["n"] == 24
    assert all(found["classes"] == first["classes"] for found in others)
    assert {name: own["n"] for name, own in first["classes"].items()} == {"red": 12, "round": 12, "big": 12}
    aurocs = [own["metrics"]["auroc"] for own in first["classes"].values()]
    assert first["metrics"]["mean_auroc"] == pytest.approx(sum(aurocs) / 3)


def test_prompts_come_by_name_or_from_clip_benchmarks_files(scored, cli, parquet, tmp_path):
    prompts, path = read_templates("varied"), tmp_path / "en_zeroshot_classification_templates.json"
    path.write_text(json.dumps({"mine": [text.replace("{}", "{c}") for text in prompts], "other": ["{c}"]}), "utf-16")
    by_name, by_file = (scored("zeroshot", "--data", parquet, "--templates", x) for x in ("varied", f"{path}#mine"))
    assert len(set(prompts)) > 20 and by_name["classes"] == by_file["classes"]
    assert "'mine', 'other'" in refusal(cli("inspect", "--data", parquet, "--templates", path))


@pytest.mark.parametrize("stored", [["b", "a"], {"1": "a", "0": "b"}, {"a": 1, "b": 0}, {"set": ["b", "a"]}])
def test_class_lists_in_json(tmp_path, stored):
    (tmp_path / "classes.json").write_text(json.dumps(stored), "utf-8-sig")
    assert read_lines(str(tmp_path / "classes.json"), "--labels") == ("b", "a")


@pytest.mark.parametrize(
    "text", ['{"1": "a", "2": "b"}', '["a", ""]', '["a", 1]', "[" * 100_000, "a\nb", '{"0": "a", "0": "b"}']
)
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "classes.json").write_text(text)
    with pytest.raises(UserError, match="Cannot read --labels"):
        read_lines(str(tmp_path / "classes.json"), "--labels")
