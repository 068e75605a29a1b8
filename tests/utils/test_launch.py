"""However they are started, processes make one run or are refused. So is a GPU that cannot be used."""

import atexit
import json
import os
import sys
import threading
from types import SimpleNamespace

import launching
import pytest
import torch
from accelerate import Accelerator
from releases import refusal
from torch import distributed

from dpclip import UserError
from dpclip.comparison import compare
from dpclip.config.compare import CompareConfig
from dpclip.utils import gpus, launch, launchers
from dpclip.utils.launch import start_accelerator

BATCH = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_NNODES": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}


def srun(rank):
    return BATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank, "SLURM_NODEID": rank}


def mpirun(rank):  # in a job of three nodes, on which srun started its daemons
    own = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank % 2}
    return srun(0) | own | {"PMIX_RANK": rank}


def torchrun(rank, size, port):
    return {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Adds variables to an environment that is put back afterwards, whoever changes it. There is no terminal."""
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.setattr(os, "ctermid", lambda: str(tmp_path / "tty"))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda variables: os.environ.update({name: str(value) for name, value in variables.items()})


@pytest.fixture
def command(models, parquet, tmp_path):
    flags = ["--model", models["siglip"], "--data", parquet, "--output", tmp_path / "run", "--json"]
    return ["train", *flags, "--method", "gcl", "--noise-multiplier", 1, "--steps", 2]


@pytest.mark.parametrize("by_torchrun", [False, True])
def test_sruns_tasks_that_know_where_to_meet_make_one_run(command, tmp_path, by_torchrun):
    port, log = launching.free_port(), tmp_path / "log"
    meeting = [
        torchrun(r, 2, port) if by_torchrun else {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} for r in (0, 1)
    ]
    tasks = launching.start_each(command, log, [srun(rank) | meeting[rank] for rank in (0, 1)])
    assert launching.finish(tasks) == [0, 0]
    assert launching.drawn(log) == json.loads((tmp_path / "run/model/privacy.json").read_text())["events"][0]["steps"]
    assert ['"epsilon"' in log.with_suffix(f".{rank}").read_text() for rank in (0, 1)] == [True, False]


@pytest.mark.parametrize("each_has", [0, 1, 2])
def test_nodes_that_would_each_train_alone_are_all_refused(command, tmp_path, each_has):
    """Plain tasks, and tasks that are each a torchrun for one machine."""
    ports, log = [launching.free_port() for _ in range(2)], tmp_path / "log"
    own = [[torchrun(rank, each_has, port) for rank in range(each_has)] or [{}] for port in ports]
    tasks = launching.start_each(command, log, [srun(node) | each for node in (0, 1) for each in own[node]])
    assert set(launching.finish(tasks)) == {2} and not launching.drawn(log) and not (tmp_path / "run").exists()
    assert all("export MASTER_ADDR" in log.with_suffix(f".{place}").read_text() for place in range(len(tasks)))


@pytest.mark.parametrize(
    "variables",
    [
        mpirun(0),
        {"PMI_SIZE": 2, "PMI_RANK": 0},
        {"MV2_COMM_WORLD_SIZE": 2, "MV2_COMM_WORLD_RANK": 0},
        {"JSM_NAMESPACE_SIZE": 2, "JSM_NAMESPACE_RANK": 0},
        {"FLUX_JOB_SIZE": 2, "FLUX_TASK_RANK": 0},
        {"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_RANK": 0},
        {"AWS_BATCH_JOB_NUM_NODES": 2, "AWS_BATCH_JOB_NODE_INDEX": 0},
        {"PALS_RANKID": 1, "MASTER_ADDR": "127.0.0.1"},
        {"PMIX_RANK": 1},
        srun(0) | {"WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"},
        srun(0) | {"WORLD_SIZE": 2},
        srun(0) | {"SLURM_PTY_PORT": 1},  # inherited from the shell of salloc
        srun(0) | {"OMPI_COMM_WORLD_SIZE": 1, "OMPI_COMM_WORLD_RANK": 0},
    ],
)
def test_a_task_that_cannot_join_the_others_is_refused(environment, monkeypatch, variables):
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 1)  # as under `srun --unbuffered`
    environment(variables)
    with pytest.raises(UserError, match=r"have not joined up.*unset [A-Z]"):
        start_accelerator()


def test_tasks_that_spend_nothing_may_each_work_alone(environment):
    environment(srun(1))
    assert start_accelerator(spends=False).num_processes == 1


@pytest.mark.parametrize("program", ["plain", "nohup", "notebook"])
def test_what_the_shell_of_srun_starts_is_alone_but_only_in_the_first_task(environment, monkeypatch, tmp_path, program):
    monkeypatch.setattr(os, "isatty", lambda descriptor: program == "plain")
    if program == "nohup":
        (tmp_path / "tty").touch()
    elif program == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    environment(srun(0) | {"SLURM_PTY_PORT": 1})
    assert start_accelerator().num_processes == 1
    environment(srun(1))
    with pytest.raises(UserError, match="have not joined up"):
        start_accelerator()


@pytest.mark.parametrize(
    "job",
    [
        "prototypes --labels a,b --epsilon 1 --output {out}",
        "eval retrieval --epsilon 1",
        "audit --epsilon 1 --output {out}",
    ],
)
def test_every_job_that_spends_is_refused_first(cli, environment, tmp_path, job):
    environment(srun(0))
    words = job.format(out=tmp_path / "run").split()
    assert "have not joined up" in refusal(cli(*words, "--model", tmp_path, "--data", tmp_path))


def test_so_is_a_comparison(environment, tmp_path):
    environment(srun(0))
    with pytest.raises(UserError, match="have not joined up"):
        compare(CompareConfig(model=str(tmp_path), data=str(tmp_path), output=tmp_path / "run"))


@pytest.mark.parametrize(
    "variables",
    [
        BATCH,
        BATCH | {"MASTER_ADDR": "127.0.0.1"},
        BATCH | {"SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_COUNT": 9},
        BATCH | {"SLURM_STEP_ID": 4294967290},  # the shell of salloc
        srun(0) | {"SLURM_STEP_NUM_TASKS": 1},
        {"OMPI_COMM_WORLD_SIZE": 1, "OMPI_COMM_WORLD_RANK": 0, "PMIX_RANK": 0},
    ],
)
def test_one_process_in_a_larger_allocation_runs(environment, variables):
    environment(variables)
    assert start_accelerator().num_processes == 1 and launchers.is_first_process()


def test_the_innermost_launcher_gives_the_ranks(environment):
    environment(mpirun(3) | {"MASTER_ADDR": "127.0.0.1"})
    assert not launchers.is_first_process()
    launchers.pass_on_ranks(launchers.own_task())
    assert [os.environ[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK")] == ["4", "3", "1"]


def test_a_group_that_accelerate_does_not_know_is_refused(monkeypatch):
    start_accelerator()
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    with pytest.raises(UserError, match="process group has 2"):
        start_accelerator()


@pytest.mark.parametrize(
    ("variable", "value", "phrase"),
    [
        ("USE_FSDP", "true", "FSDP"),
        ("USE_DEEPSPEED", "true", "DeepSpeed"),
        ("USE_MEGATRON_LM", "true", "Megatron"),
        ("USE_PARALLELISM_CONFIG", "true", "parallelism"),
        ("DYNAMO_BACKEND", "INDUCTOR", "--dynamo_backend no"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(environment, variable, value, phrase):
    environment({"ACCELERATE_USE_FSDP": "false", "ACCELERATE_DYNAMO_BACKEND": "NO"})
    start_accelerator()
    environment({f"ACCELERATE_{variable}": value})
    with pytest.raises(UserError, match=phrase):
        start_accelerator()


def _after_an_accelerator(settings, phrase):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    Accelerator(**settings)
    with pytest.raises(UserError, match=phrase):
        start_accelerator()


@pytest.mark.parametrize(
    ("settings", "phrase"), [({"mixed_precision": "fp16"}, "loss scaler"), ({"dynamo_backend": "eager"}, "compile")]
)
def test_so_are_those_of_the_scripts_own_accelerator(settings, phrase):
    assert launching.finish([launching.call(_after_an_accelerator, settings, phrase)]) == [0]


def _exiting(variables, case):
    os.environ.update({name: str(value) for name, value in variables.items()}, ACCELERATE_USE_CPU="true")
    at_exit = []
    if case == "the user's":
        distributed.init_process_group("gloo")
    atexit.register = lambda *call: at_exit.append(call)
    launch._LEAVING_SECONDS = 0.01 if case == "stuck" else 100
    start_accelerator(), start_accelerator()
    if case == "stuck":
        distributed.destroy_process_group = threading.Event().wait
    if case == "dead peer" and variables["RANK"]:
        os._exit(0)
    for function, *arguments in reversed(at_exit):
        function(*arguments)
    assert distributed.is_initialized() == (case in ("the user's", "stuck"))


@pytest.mark.parametrize("case", ["ours", "the user's", "dead peer", "stuck"])
def test_a_group_that_dpclip_started_is_destroyed_at_exit(case):
    port = launching.free_port()
    assert launching.finish([launching.call(_exiting, torchrun(rank, 2, port), case) for rank in (0, 1)]) == [0, 0]


@pytest.fixture
def machine(monkeypatch, environment, tmp_path):
    """Makes this a machine with an NVIDIA card, and with that fault."""

    def failing(message):
        def fail(*_):
            raise RuntimeError(message)

        return fail

    def build(fault, card="nvidia0"):
        for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
            os.environ.pop(name, None)
        environment({"PATH": tmp_path})
        (tmp_path / card).write_text("#!/bin/sh\necho GPU 0: NVIDIA H100\n")
        (tmp_path / card).chmod(0o700)
        monkeypatch.setattr(gpus, "_DEVICES", tmp_path)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: fault == "no kernels")
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: fault != "CPU build")
        monkeypatch.setattr(torch.cuda, "init", failing("The NVIDIA driver on your system is too old"))
        monkeypatch.setattr(gpus, "_try_kernel", failing("CUDA error: no kernel image is available"))
        monkeypatch.setattr(launch, "Accelerator", lambda cpu: started if cpu else None)

    started = start_accelerator()
    return build


@pytest.mark.parametrize(
    ("fault", "card", "cause"),
    [
        ("CPU build", "nvidia0", "built without CUDA"),
        ("CPU build", "nvidia-smi", "built without CUDA"),
        ("old driver", "nvidia3", "too old.*update the driver"),
        ("no kernels", "nvidia0", "no kernel image"),
    ],
)
def test_a_gpu_that_cannot_be_used_gives_no_silent_cpu_run(machine, caplog, fault, card, cause):
    machine(fault, card)
    with pytest.raises(UserError, match=f"{cause}.*pytorch.org.*CPU on purpose"):
        start_accelerator()
    assert start_accelerator(spends=False) and caplog.text.count("This runs on the CPU") == 1


@pytest.mark.parametrize(
    ("card", "variables"),
    [
        ("nvidia0", {"ACCELERATE_USE_CPU": "True"}),  # as `accelerate launch --cpu` sets it
        *(("nvidia0", {"CUDA_VISIBLE_DEVICES": value}) for value in ("", "-1", "NoDevFiles")),
        ("nvidiactl", {}),
    ],
)
def test_the_cpu_may_be_chosen_or_be_all_there_is(machine, environment, caplog, card, variables):
    machine("CPU build", card)
    environment(variables)
    assert start_accelerator() and not caplog.text


def test_what_spends_nothing_on_private_data_only_warns(machine, cli, models, parquet, tmp_path):
    machine("old driver")
    for command in (
        ["embed", "--data", parquet, "--output", tmp_path / "index.parquet"],
        ["eval", "retrieval", "--data", parquet],
        ["demo", "--output", parquet / "train.parquet"],  # refused once the device is chosen
    ):
        status, _, errors = cli(*command, "--model", models["clip"])
        assert (status == 0 or "no writable folder" in errors) and errors.count("This runs on the CPU") == 1


def test_another_jobs_card_is_no_gpu(machine, monkeypatch):
    machine("old driver")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert gpus.gpu_fault() is None


def test_a_missing_compiler_is_named_before_a_job_that_spends(monkeypatch):
    def bmm(left, right):
        assert left.shape[2] == right.shape[1] == 1  # the shapes that torch hands to Triton
        raise RuntimeError("Failed to find C compiler")

    start_accelerator()
    monkeypatch.setattr(Accelerator, "device", torch.device("cuda"))
    monkeypatch.setattr(gpus, "torch", SimpleNamespace(**vars(torch) | {"bmm": bmm}))
    gpus.torch.ones = lambda *shape, device: torch.ones(shape)
    monkeypatch.setattr(launch, "gpu_fault", lambda: None)
    monkeypatch.setattr(launch, "_accelerator", lambda *_: Accelerator())
    start_accelerator(spends=False)
    with pytest.raises(UserError, match=r"find C compiler.*apt install gcc python3-dev"):
        start_accelerator()
