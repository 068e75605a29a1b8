"""Several processes are one run: one sample, one noise, and the same weights as one process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import distributed_runs
import launching
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

from dpclip.gradients.parallel import assign_terms
from dpclip.utils.processes import World

ROOT = Path(__file__).parents[2]
TRAIN = ["train", "--method", "gcl"]


def accelerate(*arguments, cwd=ROOT):
    command = [sys.executable, "-m", "accelerate.commands.launch", *map(str, arguments)]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes)


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """One process; two on one node; and three on three nodes, the last two by the shipped configs."""
    folders = {count: tmp_path_factory.mktemp(f"world{count}") for count in (1, 2, 3)}
    script = [distributed_runs.__file__, models["clip"].parent]
    distributed_runs.run_all(script[1], folders[1])
    one_node = ["--config_file", "recipes/accelerate/one-node.yaml", "--num_processes", 2]
    nodes = ["--config_file", "recipes/accelerate/many-nodes.yaml", "--num_processes", 3, "--num_machines", 3]
    nodes += ["--main_process_ip", "127.0.0.1"]
    for count, commands in ((2, [one_node]), (3, [[*nodes, "--machine_rank", rank] for rank in range(3)])):
        port = ["--main_process_port", launching.free_port()]
        for process in [accelerate(*command, *port, *script, folders[count]) for command in commands]:
            _, errors = process.communicate(timeout=300)
            assert process.returncode == 0, errors
    return folders


def weights(folder):
    return tiny.flat(load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize(
    ("case", "count"), [(case, n) for n in (2, 3) for case in distributed_runs.cases_for(n) if case != "noise"]
)
def test_any_number_of_processes_gives_the_same_run(runs, models, case, count):
    alone, together = (weights(runs[number] / case / "model") for number in (1, count))
    assert (together - alone).norm() < 1e-3 * (alone - weights(models[distributed_runs.CASES[case][0]])).norm()
    first, *others = (json.loads((runs[count] / f"{case}.{rank}.json").read_text()) for rank in range(count))
    assert others == [first] * (count - 1)
    assert first["result"] == json.loads((runs[1] / f"{case}.0.json").read_text())["result"]

    def logged(number):
        steps = map(json.loads, (runs[number] / case / "private/steps.jsonl").read_text().splitlines())
        return [step[name] or 0 for step in steps for name in ("pairs", "dropped_pairs", "loss", "median_norm")]

    assert logged(count) == pytest.approx(logged(1), rel=1e-3, abs=1e-5)


def test_the_cases_include_empty_batches_and_idle_processes(runs):
    for case in ("idle-gcl", "idle-batch"):
        sizes = {json.loads(line)["pairs"] for line in (runs[3] / case / "private/steps.jsonl").open()}
        assert sizes >= {0, 2}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_noise_is_added_once(runs, models, count):
    moved = weights(runs[count] / "noise/model") - weights(models["siglip"])
    assert moved.std() == pytest.approx(0.1 * 2 * 1e-4 * 500 / 4, rel=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_dealing_keeps_terms_whole_and_loads_level(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 30, random.integers(0, 40)).tolist()
    hands = assign_terms(sizes, int(random.integers(1, 9)), micro_batch=32)
    assert sorted(term for hand in hands for term in hand) == list(range(len(sizes)))
    loads = [sum(sizes[term] for term in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@pytest.mark.parametrize("dying", [0, 1])
def test_a_process_that_dies_ends_the_run_and_another_number_resumes_it(models, parquet, tmp_path, dying):
    arguments = [*TRAIN, "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run"]
    arguments += ["--noise-multiplier", 1, "--steps", 8, "--workers", 1, "--resume"]
    log = tmp_path / "log"
    processes = launching.start(arguments, log, processes=2, step_seconds=0.2)
    launching.wait_until(lambda: launching.drawn(log) >= 2)
    processes[dying].kill()
    assert launching.finish(processes)[1 - dying] == 2
    assert "Another process of this run has died" in log.with_suffix(f".{1 - dying}").read_text()

    count = 1 + 2 * dying
    assert launching.finish(launching.start(arguments, log, processes=count)) == [0] * count
    assert (
        launching.drawn(log) <= json.loads((tmp_path / "run/model/privacy.json").read_text())["events"][0]["steps"] == 8
    )


def test_a_signal_to_one_process_stops_all_after_the_step(models, parquet, tmp_path):
    arguments = [*TRAIN, "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run"]
    log = tmp_path / "log"
    processes = launching.start([*arguments, "--noise-multiplier", 1, "--steps", 50], log, 2, step_seconds=0.2)
    launching.wait_until(lambda: launching.drawn(log) >= 1)
    for _ in range(2):  # from a scheduler, then again from the launcher
        processes[1].terminate()
        time.sleep(0.02)
    assert launching.finish(processes) == [143, 143]
    assert f"Saved after step {launching.drawn(log)}." in log.with_suffix(".0").read_text()


@pytest.mark.parametrize(
    ("flag", "values", "named"),
    [
        ("--micro-batch-size", [4, 8], "--micro-batch-size (4, not 8)"),
        ("--image-root", ["a", "b"], "the images of --data"),
    ],
)
def test_nodes_that_differ_are_refused(models, tmp_path, flag, values, named):
    for seed, folder in enumerate([tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
        tiny.picture(seed).save(folder / "1.png")
        tiny.picture(9).save(folder / "2.png")
    tiny.Dataset.from_dict({"image": ["1.png", "2.png"], "caption": ["a", "b"]}).to_parquet(tmp_path / "a/rows.parquet")
    common = [*TRAIN, "--model", models["siglip"], "--data", tmp_path / "a", "--output", tmp_path / "run"]
    arguments = [[*common, "--noise-multiplier", 1, flag, tmp_path / v if isinstance(v, str) else v] for v in values]
    assert launching.finish(launching.start(arguments.__getitem__, tmp_path / "log", processes=2)) == [2, 2]
    assert "Process 1 differs" in (tmp_path / "log.0").read_text() and named in (tmp_path / "log.1").read_text()
    assert not (tmp_path / "run").exists()


def _on_another_card(arguments, log, rank, environment):
    linear = torch.nn.functional.linear

    def rounding_otherwise(*given):
        output = linear(*given)
        return output * (1 + rank * 2**-7) if output.dtype == torch.bfloat16 and output.dim() == 3 else output

    torch.nn.functional.linear = rounding_otherwise
    launching._main(arguments, log, rank, environment, 0.0)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_processes_that_round_differently_in_bf16_train_in_fp32(models, parquet, tmp_path, tune):
    """Which of them encodes a unit depends on the other units."""
    arguments = [*TRAIN, "--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run", "--tune", tune]
    arguments = list(map(str, [*arguments, "--noise-multiplier", 1, "--steps", 1, "--precision", "bf16"]))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": launching.free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    ranked = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]
    processes = [launching.call(_on_another_card, arguments, tmp_path / "log", *own) for own in enumerate(ranked)]
    assert launching.finish(processes) == [0, 0] and "falls back to fp32" in (tmp_path / "log.0").read_text()


def test_any_error_in_the_main_process_reaches_the_others(monkeypatch):
    world, told = World(torch.device("cpu"), rank=0, size=2), []
    monkeypatch.setattr(world, "_broadcast_json", lambda message: told.append(json.loads(message)))
    with pytest.raises(FileNotFoundError):
        world.on_main(Path("no such file").read_text)
    assert "no such file" in told[0]["error"]
