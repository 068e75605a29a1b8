"""A model's files come from one commit, a .bin is read only on request, and no one is asked to convert it."""

import io
import json
import shutil
import threading
from pathlib import Path

import pytest
import releases
import tiny
import torch
from huggingface_hub import ModelCard, constants
from model_hub import Repo
from releases import card_of, files_in, record_of, refusal, train_on
from safetensors.torch import load, save
from transformers import AutoModel

from dpclip import UserError
from dpclip.comparison import compare
from dpclip.config.compare import CompareConfig
from dpclip.config.model import LoadingSettings
from dpclip.models.loading import load_encoder
from dpclip.training.engine import Engine

hub = releases.hub  # a fixture
NAME, FIRST, SECOND = "org/base", f"{0:040x}", f"{1:040x}"
SHORT_RUN = ["--noise-multiplier", 1, "--steps", 2, "--batch-size", 12, "--declared-units", 32, "--tune", "head"]


def pickled(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def as_bin(files):
    files = dict(files)
    files["pytorch_model.bin"] = pickled(load(files.pop("model.safetensors")))
    return files


def opened(name=NAME, **how):
    return load_encoder(name, how=LoadingSettings(**how))


def traits(encoder):
    """One each of the weights, the config and the processor."""
    return encoder.model.logit_scale.item(), encoder.model.config.note, encoder.image_processor.image_mean[0]


@pytest.fixture
def version(models):
    """The files of a model whose traits are all `number`."""

    def files(number, licence="mit"):
        own = files_in(models["clip"])
        config, processor = (json.loads(own[name]) for name in ("config.json", "processor_config.json"))
        processor["image_processor"]["image_mean"] = [number] * 3
        return own | {
            "model.safetensors": save(load(own["model.safetensors"]) | {"logit_scale": torch.tensor(number)}),
            "config.json": json.dumps(config | {"note": number}).encode(),
            "processor_config.json": json.dumps(processor).encode(),
            "README.md": f"---\nlicense: {licence}\n---\n".encode(),
        }

    return files


@pytest.fixture
def go_offline(hub, monkeypatch):
    def go():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.calls.clear()

    return go


@pytest.fixture
def conversions(monkeypatch):
    """Gives the repositories that transformers has set out to have a Space convert. None is contacted."""
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda name, **_: asked.append(name))

    def so_far():
        for thread in threading.enumerate():
            if "conversion" in thread.name:
                thread.join()
        return asked

    return so_far


def test_a_bin_is_read_on_request_and_no_one_converts_it(hub, version, conversions, go_offline):
    hub.repos[NAME] = Repo(False, [as_bin(version(0.25))])
    with pytest.raises(UserError, match=r"only in pytorch_model\.bin.*--allow-bin.*--revision"):
        opened()
    assert not any(b"pytorch_model.bin" in request for request in hub.received)
    assert traits(opened(allow_bin=True)) == (0.25,) * 3
    assert not conversions() and set(hub.calls) == {"info", "download"}
    AutoModel.from_pretrained(NAME)
    assert conversions() == [NAME]  # so this test can see one

    go_offline()
    assert traits(opened(allow_bin=True)) == (0.25,) * 3 and not hub.calls
    with pytest.raises(UserError, match="--allow-bin"):
        opened()


def test_safetensors_win_over_an_allowed_bin_and_may_be_sharded(hub, models, tmp_path):
    model = AutoModel.from_pretrained(models["clip"])
    folder = shutil.copytree(models["clip"], tmp_path / "shards", ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder, max_shard_size="20kB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    hub.repos[NAME] = Repo(False, [files_in(folder) | {"pytorch_model.bin": b"", "onnx/config.json": b""}])
    torch.testing.assert_close(opened(allow_bin=True).model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any(b"pytorch_model.bin" in request or b"onnx" in request for request in hub.received)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bin_that_is_not_plain_tensors_is_refused(hub, version, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    files = as_bin(version(0.25))
    content = {
        "code": pickled({"logit_scale": Touching(tmp_path / "ran")}),
        "empty": b"",
        "cut": files["pytorch_model.bin"][:5000],
        "pointer": b"version https://git-lfs",
        "list": pickled([1, 2]),
    }
    for fault, data in content.items():
        hub.repos[f"org/{fault}"] = Repo(False, [files | {"pytorch_model.bin": data}])
        with pytest.raises(UserError, match="Download it again") as refused:
            opened(f"org/{fault}", allow_bin=True)
        assert "weights_only" not in str(refused.value) and not (tmp_path / "ran").exists()


def test_all_files_are_of_the_revision_online_and_offline(hub, version, go_offline):
    hub.repos[NAME] = Repo(False, [version(0.25), version(0.5)], refs={"v1.0": 0, "refs/pr/7": 0})
    expected = {"v1.0": (0.25, FIRST), "refs/pr/7": (0.25, FIRST), FIRST: (0.25, FIRST), None: (0.5, SECOND)}
    with pytest.raises(UserError, match="no branch, tag or commit 'v2'"):
        opened(revision="v2")
    for _ in ("online", "offline"):
        for revision, (number, commit) in expected.items():
            encoder = opened(revision=revision)
            assert (traits(encoder), encoder.commit, encoder.model.name_or_path) == ((number,) * 3, commit, NAME)
        go_offline()
    with pytest.raises(UserError, match="could not be fetched"):
        opened(revision="v2")


def test_a_branch_that_moves_during_the_download_mixes_nothing(hub, version):
    later = version(0.5)

    class Moving(Repo):
        def commit(self, revision="main"):
            if "download" in hub.calls and len(self.history) == 1:
                self.history.append(later)
            return super().commit(revision)

    hub.repos[NAME] = Moving(False, [version(0.25)])
    assert traits(opened()) == (0.25,) * 3 and len(hub.repos[NAME].history) == 2


def test_a_revision_needs_a_hub_id(cli, models, parquet, tmp_path):
    flags = ["--data", parquet, "--output", tmp_path / "run", *SHORT_RUN, "--revision", "main"]
    assert "is a local folder. Drop it" in refusal(cli("train", "--model", models["clip"], *flags))
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="already loaded"):
        opened(AutoModel.from_pretrained(models["clip"]), revision="main")


def test_a_run_keeps_its_commit_when_the_branch_moves(cli, hub, version, parquet, tmp_path, monkeypatch):
    repo = hub.repos[NAME] = Repo(False, [as_bin(version(0.25))])
    run = tmp_path / "run"
    train = ["train", "--model", NAME, "--data", parquet, "--output", run, *SHORT_RUN, "--resume", "--json"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "_update", lambda *_: 1 / 0)
        cli(*train, "--allow-bin")
    repo.history.append(version(0.5, "apache-2.0"))
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.received.clear()

    assert f"began with commit {FIRST}" in refusal(cli(*train, "--revision", SECOND))
    status, out, err = cli(*train, "--revision", "main")
    assert status == 0, err
    assert cli("export", run, "--output", tmp_path / "again")[0] == 0
    for folder in (run / "model", tmp_path / "again"):
        assert record_of(folder)["base_model_commit"] == FIRST and f"commit `{FIRST}`" in card_of(folder)
        assert ModelCard(card_of(folder)).data.license == "mit"
        assert json.loads((folder / "adapter/adapter_config.json").read_bytes())["revision"] == FIRST
        assert not any(constants.HF_HUB_CACHE.encode() in data for data in files_in(folder).values())
    assert cli("verify", run / "model")[0] == 0
    scored = json.loads(cli("eval", "retrieval", "--run", run, "--json")[1])
    assert scored["baseline"].items() <= json.loads(out)["base"].items()
    assert hub.received and all(FIRST.encode() in request for request in hub.received)

    moved = shutil.copytree(opened(revision=FIRST, allow_bin=True).processor.tokenizer.name_or_path, tmp_path / "moved")
    assert cli("train", "--config", run / "private/config.yaml", "--model", moved, "--resume")[0] == 0


def test_a_hub_id_given_in_python_is_pinned_too(hub, version, rows, tmp_path):
    hub.repos[NAME] = Repo(False, [version(0.25)])
    train_on(NAME, rows, tmp_path / "run", tune="head").train()
    hub.repos[NAME].history.append(version(0.5))
    assert train_on(NAME, rows, tmp_path / "run", tune="head", resume=True).model.config.note == 0.25


def test_the_revision_is_not_the_baselines(cli, hub, version, parquet):
    hub.repos[NAME] = Repo(False, [as_bin(version(0.25))], refs={"v1": 0})
    hub.repos["org/other"] = Repo(False, [{}, as_bin(version(0.5))])
    models = ["--model", NAME, "--revision", "v1", "--baseline", "org/other", "--allow-bin"]
    status, _, err = cli("eval", "retrieval", "--data", parquet, *models)
    assert status == 0, err
    assert any(f"org/other/resolve/{SECOND}/pytorch_model.bin".encode() in request for request in hub.received)


@pytest.fixture
def tagged(hub, version):
    """Flags without either of which nothing loads."""
    hub.repos[NAME] = Repo(False, [as_bin(version(0.25)), {}], refs={"v1": 0})
    return ["--model", NAME, "--revision", "v1", "--allow-bin"]


@pytest.mark.parametrize("command", ["inspect", "prototypes", "audit"])
def test_other_commands_take_both_flags(command, cli, tagged, parquet, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))
    own = {
        "inspect": [],
        "prototypes": ["--epsilon", 8, "--labels", labels],
        "audit": [*SHORT_RUN, "--canaries", 4, "--guesses", 2],
    }
    status, _, err = cli(command, *tagged, "--data", parquet, "--output", tmp_path / "run", *own[command])
    assert status == 0, err
    if command == "prototypes":
        assert f"commit `{FIRST}`" in card_of(tmp_path / "run/model")


def test_a_comparison_takes_both(tagged, parquet, tmp_path):
    sizes = {"methods": ["gcl"], "epsilons": [8], "seeds": 1, "steps": 1, "declared_units": 32}
    config = CompareConfig(model=NAME, revision="v1", allow_bin=True, data=parquet, output=tmp_path / "sweep", **sizes)
    assert len(compare(config).runs) == 1


def test_a_search_loads_the_commit_that_embedded(cli, tagged, parquet, tmp_path):
    assert cli("embed", *tagged, "--data", parquet, "--output", tmp_path / "index.parquet")[0] == 0
    search = ["search", tmp_path / "index.parquet", "--text", next(iter(tiny.COLOURS))]
    assert "--allow-bin" in refusal(cli(*search))
    assert cli(*search, "--allow-bin")[0] == 0
