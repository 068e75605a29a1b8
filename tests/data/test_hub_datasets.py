"""Training on Hub data sets, against the stand-in."""

import gc
import hashlib
import json
import multiprocessing
import shutil
from pathlib import Path
from types import SimpleNamespace

import loopback_hub
import pytest
from datasets import Dataset
from datasets.exceptions import DatasetNotFoundError
from neighbours import PEOPLE, STRANGER, labelled, png
from reading import as_read, json_lines, write, write_tar

from dpclip import DPConfig, UserError
from dpclip.data.readers import hub, storage
from dpclip.data.sources import open_source

SCRIPT = """
import json, pathlib, shutil, sys
tests, model, *repos = sys.argv[1:]
sys.path.insert(0, tests)
from dpclip import DPConfig, DPTrainer, UserError
from dpclip.config.data import SourceSettings
from dpclip.data.inspection import inspect_data
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from reading import as_read

def outcome(read, repo, *arguments, **flags):
    try:
        return read(f"hub/{repo}", *arguments, **flags)
    except UserError as error:
        return str(error)

def trained_on(repo, cache):
    return outcome(as_read, repo, cache and pathlib.Path(cache).absolute(), unit_column="patient")

def scored_on(repo):
    return list(Records(open_source(repo).splits["train"](), SourceSettings()).captions)

def inspected(repo):
    return inspect_data(DPConfig(data=repo, unit_column="patient")).to_json()

found = {repo: trained_on(repo, "cache") for repo in repos}
found["streamed"] = {repo: trained_on(repo, None) for repo in ("base", "filtered", "plain", "classes", "splits", "csv")}
found["scored"] = {repo: outcome(scored_on, repo) for repo in ("several", "csv", "script")}
found["inspected"] = {repo: outcome(inspected, repo) for repo in ("nested", "several")}
found["own cache"] = as_read("hub/coco", pathlib.Path("coco-cache"))
shutil.copytree("cache", "sound-cache")
for file in pathlib.Path("cache").rglob("*.arrow"):
    file.write_bytes(file.read_bytes().replace(b"p0p1", b"p1p1"))
found["flipped"] = {repo: trained_on(repo, "cache") for repo in ("base", "filtered")}
flags = {"unit_column": "patient", "accept": ["no-gain"], "epsilon": 8, "steps": 1}
found["run"] = DPTrainer(args=DPConfig(model=model, data="hub/nested", output="run", **flags)).train().to_json()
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
BASE = {"data/b.parquet": labelled(PEOPLE)}
FILTERS = "configs: [{config_name: default, data_files: data/b.parquet, filters: [[patient, '!=', p2]]}]"
OTHERS = {
    "base": BASE,
    "filtered": BASE | card(FILTERS),  # which only `datasets` follows
    "plain": BASE | {"data/a.parquet": labelled([STRANGER])},
    "classes": BASE | {"data/a.parquet": labelled([STRANGER], ("dog", "cat"))},
    "splits": BASE | OWN_PARQUET,
    "csv": {"data/a.csv": "image,caption,patient\n1.png,a,017\n1.png,b,17\n"},
    "coco": {"data/train-00000-of-00001.parquet": COCO},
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


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def found(home, models):
    """What the script read. It has a process of its own, since the libraries fix their default caches on import."""
    repos = ACCEPTED | JOINED | OTHERS | {repo: files for repo, (files, _) in REFUSED.items()}
    write(home / "1.png", png("1"))
    for repo, files in repos.items():
        for name, content in files.items():
            if name.endswith(".tar"):
                write_tar(home / repo / name, content.items())
            elif name.endswith(".parquet"):
                content.to_parquet(home / repo / name)
            else:
                write(home / repo / name, content)
    command = [write(home / "read.py", SCRIPT), Path(__file__).parents[1], models["clip"], *repos]
    with loopback_hub.serving_all({f"hub/{repo}": home / repo for repo in repos}) as endpoint:
        done = loopback_hub.run_script(*command, endpoint=endpoint, home=home)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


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
    assert [own["units"] for own in found["inspected"].values()] == [len(PEOPLE)] * 2
    assert found["scored"]["several"] == [[f"of {one}"] for one in PEOPLE]
    assert found["inspected"]["nested"]["held_out"] == {"units": 1, "rows": 1, "pairs": 1}
    assert [path.name for path in home.glob("runs/inspect/private/*/*")] == ["contact-sheet.html"]
    assert not any(b"of p0" in path.read_bytes() for path in home.glob("defaults/**/*") if path.is_file())
    assert (home / "cache").stat().st_mode & 0o777 == 0o700


def test_a_script_is_not_run_and_the_way_out_is_named(found):
    assert found["scored"]["script"] == found["script"] and "hub/script is a loading script" in found["script"]


def test_a_table_that_repeats_its_images_is_kept_with_each_once(found, home):
    wanted = [["train", str(i), hashlib.sha256(x).hexdigest(), [c]] for i, x in enumerate(PHOTOS) for c in "abcde"]
    assert found["own cache"] == wanted
    kept = sum(path.stat().st_size for path in (home / "coco-cache").rglob("*") if path.is_file())
    assert 1 <= kept / sum(map(len, PHOTOS)) <= 1.2


@pytest.mark.parametrize("repo", ["parquet", "nested"])
def test_a_copy_needs_no_network_but_ends_with_the_hubs_refusal(repo, found, home, monkeypatch, caplog):
    failure = ConnectionError("no route")

    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(hub.HfApi, "dataset_info", fail)
    monkeypatch.setattr(hub.datasets, "load_dataset_builder", fail)
    offline = as_read(f"hub/{repo}", home / "sound-cache", unit_column="patient")
    assert json.loads(json.dumps(offline, default=bytes.hex)) == found[repo] and "as it was" in caplog.text
    failure = DatasetNotFoundError("it is gone")
    failure.response = SimpleNamespace(status_code=401) if repo == "nested" else None
    with pytest.raises(UserError, match=r"it is gone.*hf auth login"):
        as_read(f"hub/{repo}", home / "sound-cache", unit_column="patient")


def test_a_run_trains_and_scores_from_its_own_folder_and_leaves_no_copy(found, home):
    assert found["run"]["tuned"] and all(image for _, _, image, _ in found["nested"])
    assert not [*home.glob("run/**/p0.*"), *home.glob("defaults/**/p0.*")]


@pytest.mark.parametrize("way", ["cached", "streamed"])
def test_parquet_with_one_more_unit_is_read_as_before_or_refused(found, way):
    own = found["streamed"] if way == "streamed" else found
    assert [row[1] for row in own["plain"]] == [STRANGER, *PEOPLE] and own["plain"][1:] == own["base"]
    assert own["filtered"] == [row for row in own["base"] if row[1] != "p2"] != own["base"]
    assert "differ in their columns or classes" in own["classes"]
    assert "a single unit" in own["splits"]


def test_a_table_that_is_trained_on_gets_no_types_from_its_rows(found):
    assert "not in Parquet" in found["streamed"]["csv"] and "--cache-dir" in found["streamed"]["csv"]
    assert [row[1] for row in found["csv"]] == ["017", "17"]  # `datasets` would make them one person
    assert len(found["scored"]["csv"]) == 2


def test_a_damaged_copy_is_made_again_or_refused(found):
    assert found["flipped"]["base"] == found["base"]
    assert "is damaged. Delete that folder" in found["flipped"]["filtered"]


def test_a_new_commit_replaces_the_copy_of_its_own_split_and_repository(tmp_path, monkeypatch):
    def copies_after(repo, split, commit):
        gc.collect()
        found = hub._Listing({split: [f"hf://{repo}@{commit}/{split}.parquet"]}, rows.features.to_dict(), True)
        hub._read_parquet(repo, found, split, tmp_path / "cache")
        return set(tmp_path.glob("cache/*.pack"))

    (rows := captioned(PEOPLE)).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(hub, "fetch", lambda url, copy: shutil.copy(tmp_path / "a.parquet", copy))
    others = copies_after("hub/a", "test", 1) | copies_after("hub/b", "train", 1)
    old, new = (copies_after("hub/a", "train", commit) for commit in (1, 2))
    assert len(old) == len(new) == 3 and old & new == others


def test_a_new_download_replaces_those_that_no_job_reads_and_their_copies(tmp_path, monkeypatch):
    context, cache = multiprocessing.get_context("fork"), tmp_path / "cache"
    shard = write_tar(tmp_path / "repo/train-0.tar", samples("", PEOPLE).items())
    monkeypatch.setattr(storage, "MEMORY_LIMIT", 0)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, local_dir, **__: shutil.copytree(shard.parent, local_dir))

    def job(commit, turn):
        info = SimpleNamespace(sha=commit, siblings=[SimpleNamespace(rfilename=shard.name)])
        monkeypatch.setattr(hub.HfApi, "dataset_info", lambda *_: info)
        table = open_source("hub/a", cache, DPConfig(), to_train=True).splits["train"]()
        turn.wait(), turn.wait()
        assert table.pack.contents.exists()

    def start(commit):
        (process := context.Process(target=job, args=(commit, turn := context.Barrier(2, timeout=30)))).start()
        turn.wait()
        return lambda: (turn.wait(), process.join(), process.exitcode)[-1]

    end_first = start("first")
    assert start("second")() == start("third")() == 0
    assert sorted(file.parent.name for file in cache.rglob("*.tar")) == ["first", "third"]
    assert end_first() == start("fourth")() == 0
    assert [file.parent.name for file in cache.rglob("*.tar")] == ["fourth"] and len([*cache.glob("*.pack")]) == 1
