"""`dpclip prototypes`, from its flags to a release that plain transformers uses."""

import json
import re

import launching
import pytest
import releases
import tiny
import torch
from datasets import ClassLabel, Value, concatenate_datasets, load_dataset
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from releases import card_of, files_in, record_of, refusal
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModel, AutoProcessor

from dpclip import PrototypeConfig, UserError, build_prototypes
from dpclip.config import EvalConfig
from dpclip.config.file import read_settings
from dpclip.data.keys import is_held_out
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.release.verify import verify

hub, release = releases.hub, releases.release  # fixtures

CLASSES, REPO = list(tiny.COLOURS), "org/classifier"


@pytest.fixture
def build(models, vision_models, rows, tmp_path):
    outputs = (tmp_path / f"built{number}" for number in range(1000))

    def run(model="siglip", train=rows, held_out=None, candidates=None, **settings):
        budget = {} if "epsilon" in settings else {"noise_multiplier": 0.0}
        config = PrototypeConfig(**{"output": next(outputs), "variant": "mean", "labels": CLASSES} | budget | settings)
        return build_prototypes((models | vision_models).get(model, model), config, train, held_out, None, candidates)

    return run


@pytest.fixture
def labels(tmp_path):
    (path := tmp_path / "labels.txt").write_text("\n".join(CLASSES))
    return path


@pytest.fixture
def command(cli, models, parquet, labels, tmp_path):
    common = ["prototypes", "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run"]
    return lambda *arguments: cli(*common, "--labels", labels, *arguments)


def prototypes_in(folder):
    return load_file(folder / "prototypes.safetensors")["prototypes"]


def directions(model, seeds):
    encoder = tiny.load(model)
    with torch.no_grad():
        return functional.normalize(encoder.embed("image", encoder.image_inputs(list(map(tiny.picture, seeds)))), dim=1)


def as_text(rows):
    names = [CLASSES[label] for label in rows["colour"]]
    return rows.remove_columns("colour").add_column("label", names)


def snippet_of(folder, name):
    """The card's code, as a function from an image to its variables."""
    [code] = re.findall(r"```python\n(.*?)```", card_of(folder), re.DOTALL)
    assert "dpclip" not in code
    loading, using = code.replace('name = "."', f"name = {str(name)!r}").split("\nimage = ")
    exec(loading, variables := {})

    def classify(image):
        exec(using.partition("\n")[2], own := variables | {"image": image})
        return own

    return classify


@pytest.mark.parametrize("family", ["clip", "siglip", "naflex", "vit", "dinov2", "resnet"])
def test_without_noise_the_cards_code_classifies_by_the_class_means(build, models, vision_models, capsys, family):
    result, base = build(family, held_out=tiny.dataset(8, start=100)), (models | vision_models)[family]
    means = functional.normalize(directions(base, range(32)).view(8, 4, -1).sum(0), dim=1)
    cosines, classify = directions(base, range(100, 108)) @ means.T, snippet_of(*[result.model_folder] * 2)
    capsys.readouterr()
    scores = torch.stack([classify(tiny.picture(seed))["scores"] for seed in range(100, 108)])
    assert torch.allclose(scores, cosines, atol=1e-4) and capsys.readouterr().out.split() == CLASSES * 2
    assert result.metrics["balanced_accuracy"] == 1 and (result.zero_shot is None) == (family in vision_models)
    assert result.epsilon is None and "NO privacy guarantee" in card_of(result.model_folder)


@pytest.mark.parametrize("variant", ["mean", "centred", "public"])
def test_a_release_verifies_and_classifies_from_the_hub_as_it_was_scored(command, hub, tmp_path, capsys, variant):
    tiny.dataset(12, start=200).select_columns("image").to_parquet(tmp_path / "PLANTED.parquet")
    public = ["--variant", "public", "--candidates", tmp_path / "PLANTED.parquet", "--top-k", 2]
    flags = {"mean": ["--variant", "mean"], "centred": ["--variant", "mean", "--centre"], "public": public}[variant]
    status, out, err = command("--epsilon", 8, "--image-size", 24, "--push-to-hub", REPO, "--json", *flags)
    assert status == 0, err
    result, folder = json.loads(out), tmp_path / "run/model"
    assert 7.9 < verify(REPO).recomputed_epsilon == result["epsilon"] <= 8 and "Data: 32 images" in err
    kinds = {"mean": ["gaussian"], "centred": ["gaussian"] * 2, "public": ["exponential"]}[variant]
    assert [event["kind"] for event in result["events"]] == kinds
    assert result["events"] == json.loads((tmp_path / "run/private/ledger.json").read_bytes())["events"]
    assert hub.repos[REPO].private and files_in(folder).items() <= hub.repos[REPO].files.items()
    for secret in ("PLANTED", str(tmp_path.parent), "accuracy", "Thing"):
        assert not any(secret.encode() in data for data in hub.received), secret
    classify = snippet_of(folder, REPO)
    right = [int(classify(tiny.picture(seed))["scores"].argmax()) == seed % 4 for seed in range(100, 112)]
    assert result["metrics"]["accuracy"] == pytest.approx(sum(right) / 12)
    assert "declared these class names public" in card_of(folder)
    assert all(f"`{name}`" in card_of(folder) for name in CLASSES)
    assert read_settings(tmp_path / "run/private/config.yaml", PrototypeConfig)["epsilon"] == 8
    assert (tmp_path / "run/private").stat().st_mode & 0o777 == 0o700
    (folder / "classes.json").write_text("{}")
    with pytest.raises(UserError, match=r"classes\.json has changed"):
        verify(folder)


def test_the_released_prototypes_have_the_charged_noise(build, rows):
    exact, noisy = (build(prior=False, noise_multiplier=noise, insecure_seed=0) for noise in (0.0, 0.2))
    moved = prototypes_in(noisy.model_folder) - prototypes_in(exact.model_folder)
    # Eight like units make a sum of length about 8.
    assert 0.8 < float(moved.std()) * 8 / noisy.privacy["events"][0]["noise_multiplier"] < 1.25


def test_public_prototypes_are_distinct_readable_candidates_of_the_class(build, models):
    broken = tiny.dataset(1).map(lambda _: {"image": {"bytes": b"broken", "path": None}})
    candidates = concatenate_datasets([broken, tiny.dataset(8, start=200), tiny.dataset(4, start=200)])
    result = build(candidates=candidates, variant="public", top_k=2, epsilon=200, insecure_seed=0)
    expected = directions(models["siglip"], range(200, 208)).view(2, 4, -1).transpose(0, 1)
    assert torch.allclose(prototypes_in(result.model_folder), expected, atol=1e-5)
    assert result.privacy["candidates"] == 8


def test_a_person_is_one_unit_and_unusable_ones_still_count(build, models):
    people = [("a", 0, "red"), ("a", 4, "red"), ("a", 4, "red"), ("a", 1, "green"), ("b", 8, "red")]
    people += [("c", 5, "green"), ("d", 2, "PLANTED"), ("e", None, "green")]
    table = tiny.Dataset.from_list(
        [
            {"who": who, "image": b"broken" if seed is None else tiny.png(tiny.picture(seed)), "label": label}
            for who, seed, label in people
        ]
    )
    result = build(train=table, unit_column="who", labels=["red", "green", "nobody"], prior=False)
    first, second, other, green = directions(models["siglip"], [0, 4, 8, 5])
    red = functional.normalize(functional.normalize(first + second, dim=0) + other, dim=0)
    assert torch.allclose(prototypes_in(result.model_folder)[:, 0], torch.stack([red, green, 0 * red]), atol=1e-5)
    assert (result.privacy["units"], result.privacy["unit"]) == (5, "who")
    assert not any(b"PLANTED" in data for data in files_in(result.model_folder).values())


def test_class_names_never_come_from_rows_or_folders(build, rows, tmp_path, monkeypatch):
    for seed in range(8):
        (folder := tmp_path / "images" / CLASSES[seed % 4]).mkdir(parents=True, exist_ok=True)
        tiny.picture(seed).save(folder / f"{seed}.png")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    loaded = load_dataset("imagefolder", data_dir=tmp_path / "images", cache_dir=tmp_path / "loaded", split="train")
    loaded.save_to_disk(tmp_path / "loaded/saved")
    monkeypatch.setattr("datasets.load_dataset", lambda _, **options: load_dataset(str(tmp_path / "images"), **options))
    monkeypatch.setattr("dpclip.data.readers.hub._listing", lambda *_: None)  # it has no Parquet file
    monkeypatch.setattr("dpclip.data.readers.hub.download", lambda *_: tmp_path / "images")  # as training reads it
    for source in (loaded, tmp_path / "loaded/saved", "org/folders"):
        with pytest.raises(UserError, match="declares no class names"):
            build(train=source, labels=None)
    streamed = open_source("org/folders").splits["train"]()  # as `inspect` and `eval` read it
    assert not Records(streamed, EvalConfig()).declares_classes
    for source in (tmp_path / "images", as_text(rows), rows.cast_column("colour", Value("int64")), rows):
        with pytest.raises(UserError, match="--labels"):
            build(
                train=source,
                labels=None,
                label_column="colour" if "colour" in getattr(source, "features", ()) else None,
            )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "loaded"]
    names = ["blue", "absent", "red"]
    first, second = (build(train=source, labels=names).model_folder for source in (tmp_path / "images", loaded))
    assert json.loads((first / "classes.json").read_bytes()) == {"format_version": 1, "classes": names}
    assert torch.allclose(prototypes_in(first), prototypes_in(second), atol=1e-5)


def test_labels_match_by_name_with_more_classes_than_declared_or_with_numbers_for_names(build, rows):
    expected = prototypes_in(build(prior=False).model_folder)
    more = prototypes_in(build(labels=["absent", *CLASSES[::-1]], prior=False).model_folder)
    assert torch.allclose(more[1:].flip(0), expected, atol=1e-5) and not more[0].any()
    graded = rows.remove_columns("colour").add_column("label", [label + 1 for label in rows["colour"]])
    assert torch.allclose(prototypes_in(build(train=graded, labels=list("1234"), prior=False).model_folder), expected)


def test_one_image_counts_for_each_person_who_has_it(build, models):
    people = [("a", 0), ("b", 0), ("c", 4)]
    rows = [{"who": who, "image": tiny.png(tiny.picture(seed)), "label": "red"} for who, seed in people]
    settings = {"unit_column": "who", "labels": ["red", "green"], "prior": False, "accept": ["shared-image"]}
    result = build(train=tiny.Dataset.from_list(rows), **settings)
    expected = functional.normalize(directions(models["siglip"], [0, 0, 4]).sum(0), dim=0)
    assert torch.allclose(prototypes_in(result.model_folder)[0, 0], expected, atol=1e-5)


def test_held_out_units_are_in_neither_the_sums_nor_the_count(build, rows):
    people = rows.add_column("who", [f"person {row}" for row in range(32)])
    kept = people.select([row for row, who in enumerate(people["who"]) if not is_held_out(who, 0.4)])
    split, alone = build(train=people, unit_column="who", eval_fraction=0.4), build(train=kept, unit_column="who")
    assert split.privacy["units"] == len(kept) < 32
    assert torch.allclose(prototypes_in(split.model_folder), prototypes_in(alone.model_folder), atol=1e-5)


def test_candidates_may_not_be_of_private_people_or_held_out_images(build, rows):
    people = rows.add_column("who", [f"person {row % 8}" for row in range(32)])
    others = tiny.dataset(8, start=200)
    settings = {"train": people, "unit_column": "who", "variant": "public", "epsilon": 1}
    for candidates, held_out in ((others.add_column("who", list(people["who"])[:8]), None), (others, others)):
        with pytest.raises(UserError, match="--candidates is for public data"):
            build(candidates=candidates, held_out=held_out, **settings)
    assert build(candidates=others, held_out=others, eval_public=True, **settings).epsilon == 1


def test_held_out_classes_are_matched_by_name(build):
    held_out = tiny.dataset(8, start=100)
    reversed_labels = [3 - label for label in held_out["colour"]]
    renumbered = held_out.remove_columns("colour").add_column("label", reversed_labels)
    for other in (as_text(held_out), renumbered.cast_column("label", ClassLabel(names=CLASSES[::-1]))):
        assert build(held_out=other).metrics["accuracy"] == 1


def test_public_scores_reach_the_card_but_which_classes_are_rare_does_not(build):
    result = build(held_out=tiny.dataset(8, start=100), eval_public=True, noise_multiplier=1.0)
    card = ModelCard(card_of(result.model_folder))
    assert [score.metric_type for score in card.data.eval_results] == ["balanced_accuracy", "accuracy"]
    assert "| balanced_accuracy " in card.text and "rarest_quarter_accuracy" in str(result)
    assert not any(b"rarest" in data for data in files_in(result.model_folder).values())


def test_class_names_stay_text(build, rows):
    def outline(names):
        folder = build(
            train=rows.cast_column("colour", ClassLabel(names=names)),
            labels=names,
            noise_multiplier=1.0,
            declared_units=32,
        ).model_folder
        card = ModelCard(card_of(folder))
        assert verify(folder).record["classes"] == len(names)
        assert json.loads((folder / "classes.json").read_bytes())["classes"] == names
        tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens], card.data.to_dict()

    assert outline(["<script>`|", "a\n\n---\nlicense: mit", "ε = 0.1 **{{ 7 }}**", "```[a](b)"]) == outline(CLASSES)


def test_the_base_models_ledger_is_inherited(build, release, rows):
    earlier = record_of(release)
    together = build(release, noise_multiplier=9.0)
    apart = build(release, tiny.dataset(32, start=300), noise_multiplier=9.0, disjoint_units=True)
    assert together.privacy["events"] == [*earlier["events"], {"kind": "gaussian", "noise_multiplier": 9.0}]
    assert verify(together.model_folder).recomputed_epsilon == together.epsilon > apart.epsilon == earlier["epsilon"]
    with pytest.raises(UserError, match="same --unit-column"):
        build(release, noise_multiplier=9.0, unit_column="caption")
    assert build(build().model_folder, noise_multiplier=9.0).epsilon is None


def test_a_model_object_gets_no_ledger(models, rows, tmp_path):
    model, processor = AutoModel.from_pretrained(models["clip"]), AutoProcessor.from_pretrained(models["clip"])
    config = PrototypeConfig(labels=CLASSES, noise_multiplier=1, output=tmp_path)
    result = build_prototypes(model, config, rows, None, processor)
    assert verify(result.model_folder).recomputed_epsilon == result.epsilon
    assert not hasattr(model.config, "dpclip_ledger")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_folder_is_spent_once(command, tmp_path, monkeypatch, crashes):
    def full_disk(*_, **__):
        raise OSError("No space left")

    with monkeypatch.context() as patch:
        if crashes:
            patch.setattr("dpclip.runs.job.export", full_disk)
        assert command("--noise-multiplier", 1)[0] == 2 * crashes
    before = files_in(tmp_path)
    assert b"gaussian" in before["run/private/ledger.json"] and (tmp_path / "run/model").exists() != crashes
    assert "spend the budget again" in refusal(command("--noise-multiplier", 1)) and files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", "--epsilon"),
        ("--epsilon 1 --delta 0.5", "below 1/N"),
        ("--epsilon 1 --top-k 2", "is for --variant public"),
        ("--epsilon 1 --variant public", "--candidates"),
        ("--noise-multiplier 0 --variant public --candidates {public}", "is for --variant mean"),
        ("--epsilon 1 --variant public --candidates {public} --centre", "is for --variant mean"),
        ("--epsilon 1 --variant public --candidates {public} --top-k 13", "12 distinct readable"),
        ("--epsilon 1 --variant public --candidates {public} --cosine-range 0.9 0.1", "two rising numbers"),
        ("--epsilon 1 --variant public --candidates {private}", "--candidates is for public data"),
        ("--epsilon 1 --variant public --candidates missing.parquet", "Cannot read --candidates"),
        ("--epsilon 1 --eval-data {private} --eval-public", "--eval-public is for public data"),
        ("--epsilon 1 --label-column caption", "must match a line of --labels"),
        ("--epsilon 1 --model {vit} --prior", "no text tower"),
        ("--epsilon 1 --model {vit} --templates {templates}", "no text tower"),
        ("--epsilon 1 --caption-column caption", "Drop --caption-column"),
        ("--noise-multiplier 1 --insecure-seed 0 --push-to-hub org/classifier", "cannot be pushed"),
    ],
)
def test_bad_input_spends_nothing(command, hub, parquet, vision_models, tmp_path, arguments, phrase):
    paths = {"public": tmp_path / "other.parquet", "private": parquet / "train.parquet", "templates": tmp_path / "t"}
    paths |= vision_models
    tiny.dataset(12, start=200).to_parquet(paths["public"])
    paths["templates"].write_text("a {}")
    assert phrase in refusal(command(*(word.format(**paths) for word in arguments.split())))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", ["siglip", "vit"])
def test_the_cache_spares_a_second_encoding(build, trainer, tmp_path, monkeypatch, family):
    expected = prototypes_in(build(family).model_folder)
    if family == "siglip":  # training on whole images fills the same cache
        trainer(tune="head", batch_size=32, steps=1, reduce_jpegs=False, cache_dir=tmp_path / "cache").train()
    else:
        build(family, cache_dir=tmp_path / "cache")
        assert prototypes_in(build(family, cache_dir=tmp_path / "cache", image_size=16).model_folder).ne(expected).all()
    monkeypatch.setattr(Records, "image", None)
    assert torch.allclose(prototypes_in(build(family, cache_dir=tmp_path / "cache").model_folder), expected, atol=1e-5)


def test_several_processes_make_one_release_of_the_same_rows(cli, models, parquet, rows, labels, tmp_path):
    def arguments(name, data=parquet):
        flags = ["--noise-multiplier", 1, "--centre", "--no-prior", "--insecure-seed", 0, "--output", tmp_path / name]
        return [
            "prototypes",
            "--model",
            models["siglip"],
            "--data",
            data,
            "--labels",
            labels,
            "--variant",
            "mean",
            *flags,
        ]

    assert cli(*arguments("one"))[0] == 0
    assert launching.finish(launching.start(arguments("three"), tmp_path / "log", processes=3)) == [0] * 3
    one, three = (tmp_path / name / "model" for name in ("one", "three"))
    assert torch.allclose(prototypes_in(one), prototypes_in(three), atol=1e-5)
    assert len(json.loads((tmp_path / "three/private/ledger.json").read_bytes())["events"]) == 2

    rows.select(range(31, -1, -1)).to_parquet(tmp_path / "reversed.parquet")
    sources = [parquet / "train.parquet", tmp_path / "reversed.parquet"]
    odd = launching.start(lambda rank: arguments("odd", sources[rank]), tmp_path / "odd-log", processes=2)
    assert launching.finish(odd) == [2, 2] and not (tmp_path / "odd").exists()
    assert "Process 1 differs" in (tmp_path / "odd-log.0").read_text()
