import json
import os
import socket

import pytest
import tiny
import tiny_vision
import torch
import transformers
from datasets import Dataset
from huggingface_hub import snapshot_download

from dpclip import DPConfig, DPTrainer, Interrupted
from dpclip.cli import main
from dpclip.training.engine import Engine
from dpclip.utils.gpus import gpu_fault

transformers.logging.disable_progress_bar()
torch.backends.cudnn.allow_tf32 = False  # the reference convolution must be exact
torch.set_num_threads(1)  # tiny tensors only lose time to threads
if gpu_fault():  # or every job would be refused
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    os.environ["ACCELERATE_USE_CPU"] = "true"


@pytest.fixture(autouse=True)
def loopback_only(request):
    """Fails a test that looks up another host, even where a library swallows the error."""
    resolve, refused = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1" and "download" not in request.fixturenames:
            refused.append(host)
            raise AssertionError(f"a test tried to reach {host}")
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield
    assert not refused, f"a test tried to reach {refused}"


@pytest.fixture(autouse=True)
def any_size(request):
    """The tests' data is far too small to gain, so `--method auto` would refuse it all."""
    with pytest.MonkeyPatch.context() as patch:
        if "refusing_small_data" not in request.fixturenames:
            patch.setattr("dpclip.training.auto.no_gain", lambda method: iter(()))
        yield


@pytest.fixture
def refusing_small_data():
    """Turns `any_size` off."""


@pytest.fixture
def download():
    """Fetches a pretrained model or skips the test, which alone may use the network."""

    def fetch(name):
        try:
            snapshot_download(name, allow_patterns=["*.json", "*.model", "*.safetensors"])
        except OSError:
            pytest.skip("the Hub is out of reach")
        return name

    return fetch


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: tiny.save_model(family, folder / family) for family in tiny.FAMILIES}


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return {family: tiny_vision.save_model(family, folder / family) for family in tiny_vision.FAMILIES}


@pytest.fixture(scope="session")
def rows():
    return tiny.dataset(32)


@pytest.fixture(scope="session")
def parquet(tmp_path_factory, rows):
    """A folder with train.parquet and validation.parquet."""
    folder = tmp_path_factory.mktemp("data")
    rows.to_parquet(folder / "train.parquet")
    tiny.dataset(12, start=100).to_parquet(folder / "validation.parquet")
    return folder


@pytest.fixture
def trainer(models, rows, tmp_path):
    """Builds a trainer for a short run in a new folder."""
    outputs = (tmp_path / f"run{number}" for number in range(1000))

    def build(family="siglip", train=rows, held_out=None, trackers=(), callbacks=None, **settings):
        defaults = {"output": next(outputs), "noise_multiplier": 1.0, "method": "gcl"}
        defaults |= {} if settings.get("method") == "moments" else {"steps": 2, "batch_size": 12}
        # A noisy count would give every run a plan of its own. `declared_units=None` asks for it.
        defaults["declared_units"] = len(train) if isinstance(train, Dataset) else None
        config = DPConfig(**defaults | {"precision": "fp32"} | settings)
        return DPTrainer(models[family], config, train, held_out, trackers=trackers, callbacks=callbacks)

    return build


@pytest.fixture
def cli(capsys):
    """Runs `dpclip`, and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def done(cli):
    """Runs a command that must succeed, and gives its JSON."""

    def run(*arguments):
        status, out, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(out)

    return run


@pytest.fixture
def stop(trainer, tmp_path, monkeypatch):
    """Starts a run in `tmp_path/run` that crashes, or gets a signal, during a step."""

    def run(step, number=None, **settings):
        update = Engine._update

        def disturbed(engine, *arguments):
            if engine.steps_done + 1 == step:
                if number is None:
                    raise MemoryError
                os.kill(os.getpid(), number)
            update(engine, *arguments)

        with monkeypatch.context() as patch, pytest.raises(Interrupted if number else MemoryError):
            patch.setattr(Engine, "_update", disturbed)
            trainer(output=tmp_path / "run", **settings).train()
        return tmp_path / "run"

    return run


@pytest.fixture
def no_dry_run(monkeypatch):
    """For tests that count what is encoded: no made-up input is."""
    monkeypatch.setattr("dpclip.encoding.cache._try_device", lambda *_: (True, ""))
    monkeypatch.setattr("dpclip.training.trainer.dry_run_step", lambda *_: None)
