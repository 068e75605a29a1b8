"""The commands on a simulated device, where a tensor that is left on the CPU fails as it would on a GPU."""

import io
import json
import logging
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from unittest import mock

import launching
import pytest
import simulated_device
import tiny
import torch
from safetensors.torch import load_file

from dpclip.cli import main
from dpclip.methods.anchored import banks
from dpclip.training import checkpoint
from dpclip.training.engine import Engine
from dpclip.utils import tensor_files

pytestmark = pytest.mark.skipif(not simulated_device.IS_POSSIBLE, reason="this torch has no backends in Python")
ANY_RUN = "--eval-limit 8 --micro-batch-size 8 --insecure-seed 0 --workers 0"
RUN = f"--method gcl --steps 1 --batch-size 6 --group-size 3 {ANY_RUN}"
NOISE, LABELS = "--noise-multiplier 2 --declared-units 32", "--label-column colour --labels NAMES"
TRAINING = {
    "gcl": ("siglip", f"{NOISE} --views 1 --workers 1 --eval-public"),
    "gcl in full": ("clip", f"{NOISE} --tune full --gradient-checkpointing --optimizer sgd"),
    "batch": ("clip", f"{NOISE} --method batch --last-layers 1 --micro-batch-size 3"),
    "sketch": ("siglip", f"{NOISE} --method anchored"),
    "public": ("naflex", f"{NOISE} --method anchored --tune lora --freeze text --negatives PUBLIC"),
    "classes": ("clip", f"{NOISE} --method anchored --negatives classes {LABELS} --bank-size 3"),
    "lora+head": ("siglip", f"{NOISE} --method anchored --tune lora+head --last-layers 1 --steps 2 --optimizer sgd"),
    "logit": ("siglip", f"{NOISE} --method logit --batch-size 3 --spread-out 0.5 --last-layers 1"),
    "nonprivate": ("siglip", "--method nonprivate --loss sigmoid --last-layers 1"),
    "selective": ("clip", f"{NOISE} --tune head --selective-release --steps 2"),
    "blend": ("siglip", f"{NOISE} --tune head --blend auto --private-scores {LABELS}"),
    "images by a transformer": ("vit", f"{NOISE} {LABELS}"),
    "images by convolutions": ("resnet", f"{NOISE} --tune full"),
}
COMPARED = ("gcl in full", "lora+head")  # with the CPU, which takes as long again


@pytest.fixture(scope="module")
def elsewhere():
    """Calls a function in the one process that has the device."""
    with ProcessPoolExecutor(1, launching._CONTEXT, _start) as process:
        yield lambda *call: process.submit(*call).result(timeout=300)


def _start():
    torch.set_num_threads(1)
    simulated_device.install()


def _command(arguments):
    simulated_device.CALLS.clear()
    with redirect_stdout(io.StringIO()) as out, mock.patch.object(logging.Logger, "warning") as warning:
        assert main(arguments) == 0
    assert simulated_device.CALLS[torch.ops.aten.convolution] or simulated_device.CALLS[torch.ops.aten.addmm]
    assert "same device" not in str(warning.mock_calls)  # a report's fault, for one, is only a warning
    return json.loads(out.getvalue())


@pytest.fixture
def on_both(elsewhere, cli, models, vision_models, parquet, tmp_path):
    """Runs a command on the device and on the CPU, with the OUTPUT `tmp_path/device` and `tmp_path/cpu`."""
    tiny.dataset(6, 200).to_parquet(tmp_path / "public.parquet")
    (tmp_path / "names.txt").write_text("\n".join(tiny.COLOURS))

    def run(family, command, on_cpu=True):
        def words(output):
            paths = {"OUTPUT": tmp_path / output, "PUBLIC": tmp_path / "public.parquet", **models}
            paths["NAMES"] = tmp_path / "names.txt"
            common = ["--model", (models | vision_models)[family], "--data", parquet, "--json"]
            return [*(str(paths.get(word, word)) for word in command.split()), *map(str, common)]

        on_device = elsewhere(_command, words("device"))
        if not on_cpu:
            return on_device, None
        status, out, _ = cli(*words("cpu"))
        assert status == 0
        return on_device, json.loads(out)

    return run


def assert_same_tensors(folder, name):
    on_device, on_cpu = (load_file(folder / output / name) for output in ("device", "cpu"))
    torch.testing.assert_close(on_device, on_cpu, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", TRAINING)
def test_training(on_both, tmp_path, case):
    family, flags = TRAINING[case]
    on_both(family, f"train --output OUTPUT --precision fp32 {RUN} {flags}", on_cpu=case in COMPARED)
    assert (tmp_path / "device/private/report.html").is_file()
    if case in COMPARED:
        assert_same_tensors(tmp_path, "model/model.safetensors")


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_moments_score_as_on_the_cpu(on_both, family):
    on_device, on_cpu = on_both(family, f"train --output OUTPUT --precision fp32 --noise-multiplier 0 {ANY_RUN}")
    assert on_device["method"] == "moments" and on_device["tuned"] == on_cpu["tuned"]


@pytest.mark.parametrize("budget", ["", "--epsilon 1 --insecure-seed 0"])
@pytest.mark.parametrize("task", ["retrieval", f"zeroshot {LABELS}"])
def test_eval_gives_the_cpus_scores(on_both, task, budget):
    on_device, on_cpu = on_both("siglip", f"eval {task} --baseline clip --micro-batch-size 8 {budget}")
    assert on_device["metrics"] == on_cpu["metrics"] and on_device["baseline"] == on_cpu["baseline"]


def test_judged_queries_give_the_cpus_scores(on_both, tmp_path):
    (tmp_path / "queries").write_text("a\tred\nb\tblue")
    (tmp_path / "qrels").write_text("".join(f"{'ab'[x % 2]} 0 {name} {x}\n" for x, name in enumerate(tiny.COLOURS)))
    flags = f"--queries {tmp_path}/queries --qrels {tmp_path}/qrels --id-column colour --micro-batch-size 8"
    on_device, on_cpu = on_both("siglip", f"eval retrieval {flags}")
    assert on_device["metrics"] == on_cpu["metrics"]


def test_probes_give_the_cpus_scores(on_both):
    on_device, on_cpu = on_both("vit", f"eval probe {LABELS}")
    assert on_device["metrics"] == on_cpu["metrics"]


@pytest.mark.parametrize("variant", ["mean --centre", "public --candidates PUBLIC --top-k 2", "probe"])
def test_prototypes_are_the_cpus(on_both, tmp_path, variant):
    flags = f"--epsilon 1 --insecure-seed 0 --micro-batch-size 8 {LABELS} --variant {variant}"
    on_both("siglip", f"prototypes --output OUTPUT {flags}")
    assert_same_tensors(tmp_path, f"model/{'probe' if 'probe' in variant else 'prototypes'}.safetensors")


def _evaluate(expression):
    eval(expression, {"host": torch.ones(2), "device": torch.ones(2, device=simulated_device.TYPE), "torch": torch})


@pytest.mark.parametrize(
    "mistake", ["device + host", "torch.cat([device, host])", "host[device > 0]", "host[0].add_(device[0])"]
)
def test_the_device_refuses_to_mix(elsewhere, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        elsewhere(_evaluate, mistake)


def test_the_device_refuses_numpy(elsewhere):
    with pytest.raises(TypeError, match="numpy"):
        elsewhere(_evaluate, "device.numpy()")


def _with_the_bank_on_the_cpu(arguments):
    draw = banks.Bank.draw

    def on_cpu(bank, world):
        return banks.Negatives({side: rows.cpu() for side, rows in draw(bank, world).embeddings.items()})

    with mock.patch.object(banks.Bank, "draw", on_cpu):
        main(arguments)


def test_a_bank_that_is_left_on_the_cpu_fails_the_run(elsewhere, models, parquet, tmp_path):
    paths = ["--model", models["clip"], "--data", parquet, "--output", tmp_path / "run"]
    with pytest.raises(RuntimeError, match="same device"):
        elsewhere(_with_the_bank_on_the_cpu, [*f"train {RUN} {NOISE} --method anchored".split(), *map(str, paths)])


def _with_slow_checkpoints(arguments, failing):
    """Each write but the last waits until the next step has begun, which it can only from another thread."""
    write, step, begun, written = checkpoint._write, Engine.step, threading.Semaphore(0), []

    def slowly(folder, tensors, metadata):
        number = json.loads(metadata["dpclip"])["steps_done"]
        in_background = threading.current_thread() is not threading.main_thread()
        assert not in_background or begun.acquire(timeout=60)
        written.append((number, in_background))
        if number in failing:
            raise OSError("the disk is gone")
        write(folder, tensors, metadata)

    def stepping(engine, *given):
        if engine.steps_done:
            begun.release()
        return step(engine, *given)

    with mock.patch.object(checkpoint, "_write", slowly), mock.patch.object(Engine, "step", stepping):
        return main(arguments), written


@pytest.mark.parametrize(
    ("failing", "status", "written"),
    [
        ((), 0, [(1, True), (2, True), (3, True), (4, False)]),
        ((1,), 0, [(1, True), (2, False), (3, True), (4, False)]),
        ((2, 3), 2, [(1, True), (2, True), (3, False), (3, False)]),
    ],
)
def test_checkpoints_are_written_during_the_next_step(elsewhere, models, parquet, tmp_path, failing, status, written):
    paths = ["--model", models["clip"], "--data", parquet, "--output", tmp_path / "run"]
    arguments = [*f"train {RUN} {NOISE} --tune head --steps 4".split(), *map(str, paths)]
    assert elsewhere(_with_slow_checkpoints, arguments, failing) == (status, written)
    _, metadata = tensor_files.load(tmp_path / "run/private/checkpoint.safetensors")
    assert json.loads(metadata["dpclip"])["steps_done"] == (1 if status else 4)
