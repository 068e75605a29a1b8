"""Training on Hub data sets, against the stand-in."""

import hashlib
import json
import socket
from pathlib import Path
from types import SimpleNamespace

import loopback_hub
import pytest
from datasets import Dataset
from datasets.exceptions import DatasetNotFoundError
from neighbours import PEOPLE, STRANGER, labelled, png
from reading import as_read, json_lines, write, write_tar

from dpclip import UserError
from dpclip.data.readers import hub

SCRIPT = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from dpclip import DPConfig, UserError
from dpclip.config.data import SourceSettings
from dpclip.data.inspection.report import inspect_data
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from reading import as_read

def outcome(repo):
    try:
        return as_read(repo, pathlib.Path("cache"), unit_column="patient")
    except UserError as error:
        return str(error)

found = {repo.removeprefix("hub/"): outcome(repo) for repo in sys.argv[2:]}
if len(found) > 1:
    found["inspected"] = inspect_data(DPConfig(data="hub/nested", unit_column="patient")).to_json()
    found["scored"] = len(Records(open_source("hub/shards").splits["train"](), SourceSettings()))
    found["streamed"] = list(Records(open_source("hub/several").splits["train"](), SourceSettings()).captions)
    found["inspected shards"] = inspect_data(DPConfig(data="hub/several", unit_column="patient")).to_json()
    try:
        open_source("hub/script")
    except UserError as error:
        found["scored script"] = str(error)
    found["own cache"] = as_read("hub/coco", pathlib.Path("coco-cache"))
print(json.dumps(found, default=bytes.hex))
"""


def samples(folder, people):
    return {
        f"{folder}{person}{suffix}": data
        for person in people
        for suffix, data in {
            ".png": png(person),
            ".txt": f"of {person}".encode(),
            ".json": json.dumps({"patient": person}).encode(),
        }.items()
    }


def table(people, folder=""):
    lines = json_lines([("file_name", "text", "patient"), *((f"{one}.png", f"of {one}", one) for one in people)])
    return {f"{folder}metadata.jsonl": lines} | {f"{folder}{one}.png": png(one) for one in people}


def card(text):
    return {"README.md": f"---\n{text}\n---\n"}


def config(files):
    return card(f"configs: [{{config_name: default, data_files: {files}}}]")


def captioned(people):
    rows = [{"image": png(one), "text": f"of {one}", "patient": one} for one in people]
    return Dataset.from_list(rows)


FEATURES = "{features: [{name: image, dtype: image}, {name: text, dtype: string}, {name: patient, dtype: string}]}"
PHOTOS = [png(one) + bytes([number]) * 100_000 for number, one in enumerate(PEOPLE)]
COCO = Dataset.from_list([{"image": data, "cocoid": i, "caption": c} for i, data in enumerate(PHOTOS) for c in "abcde"])
NESTED = samples("data/train/", PEOPLE) | samples("data/test/", ["q"])
SHARDS = {"train-0.tar": samples("", PEOPLE), "test-0.tar": samples("", ["q"])}
OWN_PARQUET = {"data/train-00000-of-00001.parquet": labelled([STRANGER])}
ACCEPTED = {
    "folders": samples("train/", PEOPLE) | samples("test/", ["q"]) | card("license: mit"),
    "nested": NESTED,
    "metadata": table(PEOPLE, "train/") | table(["q"], "test/"),
    "shards": SHARDS,
    "several": {f"train-{one}.tar": samples("", [one]) for one in PEOPLE} | {"test-0.tar": samples("", ["q"])},
    "parquet": {"train.parquet": captioned(PEOPLE), "test.parquet": captioned(["q"])},
    "cast": {"train.parquet": captioned(PEOPLE), "test.parquet": captioned(["q"])} | card(f"dataset_info: {FEATURES}"),
    "carded": {"a.tar": samples("", PEOPLE), "b.tar": samples("", ["q"]), "train.tar": samples("", ["old"])}
    | config("[{split: train, path: 'a*.tar'}, {split: test, path: b.tar}]"),
}
JOINED = {
    "nested-joined": NESTED | samples("data/train/", [STRANGER]),
    "shards-outvoted": SHARDS | {"train-1.tar": samples("", [STRANGER])} | {f"{i}.png": png("own") for i in range(9)},
}
REFUSED = {
    "own-parquet": (NESTED | OWN_PARQUET, "a single unit"),
    "outvoted-parquet": ({"a.parquet": labelled(PEOPLE)} | table([STRANGER]) | {"2.png": png("2")}, "not in Parquet"),
    "own-table": (NESTED | table([STRANGER], "data/train/"), "a single unit"),
    "own-root": (NESTED | samples("", [STRANGER]), "splits in 'data', and images outside"),
    "own-root-by-case": (samples("data/Train/", PEOPLE) | samples("data/x/", [STRANGER]), "images outside"),
    "other-words": (samples("training/", PEOPLE) | samples("testing/", ["q"]), "the Hub puts 'testing/q.png'"),
    "zipped": (NESTED | {"more.zip": b"PK"}, "cannot read the archive 'more.zip'"),
    "card-of-images": (NESTED | config("'data/train/*.png'"), "does not name tables or shards alone"),
    "card-of-folder": (NESTED | card("configs: [{config_name: a, data_dir: data/test}]"), "sets 'data_dir'"),
    "card-of-two": (SHARDS | card("configs: [{config_name: a}, {config_name: b}]"), "several configs"),
    "card-of-classes": (SHARDS | card("dataset_info: {features: [{dtype: {class_label: {}}}]}"), "--labels"),
    "script": ({"script.py": "raise SystemExit(9)"} | card("license: mit"), "--revision refs/convert/parquet"),
    "card-broken": (SHARDS | card("configs: ["), "card cannot be read"),
}


def read_from(endpoint, home, *repos):
    script = write(home / "read.py", SCRIPT)
    done = loopback_hub.run_script(script, Path(__file__).parents[1], *repos, endpoint=endpoint, home=home)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def found(home):
    repos = ACCEPTED | JOINED | {repo: files for repo, (files, _) in REFUSED.items()}
    repos["coco"] = {"data/train-00000-of-00001.parquet": COCO}
    for repo, files in repos.items():
        for name, content in files.items():
            if name.endswith(".tar"):
                write_tar(home / repo / name, content.items())
            elif name.endswith(".parquet"):
                content.to_parquet(home / repo / name)
            else:
                write(home / repo / name, content)
    folders = {f"hub/{repo}": home / repo for repo in repos}
    with loopback_hub.serving_all(folders) as endpoint:
        return read_from(endpoint, home, *folders)


@pytest.mark.parametrize("repo", ACCEPTED)
def test_the_repository_is_read_in_its_own_splits(found, repo):
    wanted = [*(("train", one, [f"of {one}"]) for one in PEOPLE), ("held out", "q", ["of q"])]
    assert not isinstance(found[repo], str), found[repo]
    assert [(side, key, texts) for side, key, _, texts in found[repo]] == wanted


@pytest.mark.parametrize("repo", JOINED)
def test_one_more_unit_leaves_the_others_as_they_were(found, repo):
    before = found[repo.partition("-")[0]]
    assert [row for row in found[repo] if row[1] != STRANGER] == before and len(found[repo]) == len(before) + 1


@pytest.mark.parametrize("repo", REFUSED)
def test_what_would_be_read_otherwise_is_refused(found, repo):
    assert REFUSED[repo][1] in found[repo]


def test_inspect_and_eval_need_no_cache_folder_and_no_copy_strays(found, home):
    assert found["inspected"]["units"] == found["scored"] == len(PEOPLE)
    assert found["inspected"]["held_out"] == {"units": 1, "rows": 1, "pairs": 1}
    assert [path.name for path in home.glob("runs/inspect/private/*/*")] == ["contact-sheet.html"]
    assert not any(b"of p0" in path.read_bytes() for path in home.glob("defaults/**/*") if path.is_file())
    assert (home / "cache").stat().st_mode & 0o777 == 0o700


def test_several_shards_need_no_cache_folder(found):
    assert found["streamed"] == [[f"of {one}"] for one in PEOPLE]
    assert found["inspected shards"]["units"] == len(PEOPLE)


def test_a_script_is_not_run_and_the_way_out_is_named(found):
    assert found["scored script"] == found["script"] and "hub/script is a loading script" in found["script"]


def test_a_table_that_repeats_its_images_is_kept_with_each_once(found, home):
    wanted = [["train", str(i), hashlib.sha256(x).hexdigest(), [c]] for i, x in enumerate(PHOTOS) for c in "abcde"]
    assert found["own cache"] == wanted
    kept = sum(path.stat().st_size for path in (home / "coco-cache").rglob("*") if path.is_file())
    assert 1 <= kept / sum(map(len, PHOTOS)) <= 1.2


def test_a_downloaded_repository_needs_no_network(found, home):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = read_from(f"http://127.0.0.1:{closed.getsockname()[1]}", home, "hub/nested")
    assert offline["nested"] == found["nested"]


def test_a_run_trains_and_scores_from_its_own_folder_and_leaves_no_copy(models, found, home, tmp_path):
    script = write(tmp_path / "run.py", "import runpy; runpy.run_module('dpclip', run_name='__main__')")
    arguments = ["--model", models["clip"], "--data", "hub/nested", "--epsilon", 8, "--steps", 1, "--output", "run"]
    arguments += ["--unit-column", "patient", "--accept", "no-gain"]
    with loopback_hub.serving("hub/nested", home / "nested") as endpoint:
        done = loopback_hub.run_script(script, "train", *arguments, "--json", endpoint=endpoint, home=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tuned"] and "unreadable" not in done.stderr
    assert not list(tmp_path.rglob("p0.*"))


def test_a_copy_of_parquet_needs_no_network_but_ends_with_the_hubs_refusal(found, home, monkeypatch, caplog):
    failure = ConnectionError("no route")

    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(hub.HfApi, "dataset_info", fail)
    monkeypatch.setattr(hub.datasets, "load_dataset_builder", fail)
    offline = as_read("hub/parquet", home / "cache", unit_column="patient")
    assert json.loads(json.dumps(offline, default=bytes.hex)) == found["parquet"] and "as it was" in caplog.text
    failure = DatasetNotFoundError("it is gone")
    with pytest.raises(UserError, match="it is gone"):
        as_read("hub/parquet", home / "cache", unit_column="patient")


def test_an_earlier_copy_is_not_used_once_the_hub_refuses_the_repository(tmp_path, monkeypatch, caplog):
    write(tmp_path / "repositories/org--data/latest", "abc")
    failure = ConnectionError("no route")

    def fail(*_):
        raise failure

    monkeypatch.setattr(hub.HfApi, "dataset_info", fail)
    assert hub.download("org/data", tmp_path).name == "abc" and "as it was at commit abc" in caplog.text
    failure.response = SimpleNamespace(status_code=401)
    with pytest.raises(UserError, match="hf auth login"):
        hub.download("org/data", tmp_path)
