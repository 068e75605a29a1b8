"""The `dpclip` program. No module here imports torch before its command runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from dpclip.cli.command import Command, Group, Parser, Report, execute, run_script
from dpclip.cli.evaluate import score
from dpclip.cli.plan import show_plan
from dpclip.config import DPConfig, EvalConfig, PlanConfig
from dpclip.config.commands import AccountConfig, AuditConfig, PrototypeConfig
from dpclip.config.export import ExportConfig
from dpclip.config.serving import EmbedConfig, SearchConfig
from dpclip.utils.files import unused_path
from dpclip.version import __version__

__all__ = ["Report", "main", "run_script", "score"]
_DEMO = {"model": "google/siglip-base-patch16-224", "templates": ("a handwritten digit {}",), "epsilon": 8.0}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The words after `dpclip`. By default, those of the command line.

    Returns:
        The exit status: 0, 2 for a user's mistake, or 128 + the signal that stopped it.

    Example:
        main(["plan", "--units", "50000", "--epsilon", "3"])
    """
    parser = Parser(prog="dpclip", description="Fine-tune CLIP and SigLIP with differential privacy.")
    parser.add_argument("--version", action="version", version=f"dpclip {__version__}")
    Group("dpclip", "", COMMANDS).register(parser)
    return execute(parser, argv)


def _demo(config: DPConfig) -> Report:
    from dpclip.data.sources import load_digits
    from dpclip.training.trainer import DPTrainer
    from dpclip.utils.launch import start_accelerator

    if not config.data and start_accelerator(spends=False).device.type == "cpu":  # the digits are public
        os.environ["ACCELERATE_USE_CPU"] = "true"
    config = replace(config, output=config.output or unused_path("runs/demo"))
    if config.model == _DEMO["model"]:  # this size suits a CPU, and may not fit another model's patches
        config = replace(config, image_size=config.image_size or 112)
    if not config.data:
        config = replace(config, labels=config.labels or tuple("0123456789"))
    return DPTrainer(args=config, train_dataset=config.data or load_digits()).train()


def _inspect(config: DPConfig) -> Report:
    from dpclip.data.inspection import inspect_data

    if not (config.data and (config.model or config.has_budget)):
        return inspect_data(config)
    # These are slow to import, and needed only for tokens, the rule for keys and the budget.
    from dpclip.models.loading import load_encoder
    from dpclip.release.lineage import ancestors_of
    from dpclip.runs.ancestors import run_of, with_image_key
    from dpclip.training import auto

    encoder = load_encoder(config.model, how=config) if config.model else None
    config = with_image_key(config, ancestors_of(encoder) if encoder else [])
    if encoder:
        tokenizer, lower_case = encoder.processor.tokenizer, encoder.family.lower_case
        found = inspect_data(config, tokenizer, lower_case=lower_case, base_run=run_of(encoder))
    else:
        found = inspect_data(config)
    if config.method != "auto" or not config.has_budget or "no-gain" in config.accept:
        return found
    return found.refusing(list(auto.no_gain(auto.planned(config, found.units, encoder))))


def _train(config: DPConfig) -> Report:
    from dpclip.training.trainer import DPTrainer

    return DPTrainer(args=config).train()


def _prototypes(config: PrototypeConfig) -> Report:
    from dpclip.prototypes import build_prototypes

    return build_prototypes(args=config)


def _push(folder: str, *options: Any) -> Report:
    from dpclip.release.push import push
    from dpclip.runs.related import announce

    announce(folder)
    return push(folder, *options)


def _lazy(name: str) -> Callable[..., Report]:
    """Stand for the function `name`, whose module is imported at the first call."""
    return lambda *arguments: resolve_name(name)(*arguments)


_PATH = {"path": {"metavar": "PATH", "help": "the account's folder, which the data's owners share"}}
_ACCOUNT_COMMANDS = (
    Command(
        "open",
        "Open an account, with a cap that can never be changed.",
        _lazy("dpclip.cli.account:create"),
        AccountConfig,
        _PATH,
    ),
    Command(
        "show",
        "List who spent what, and what a next job could have.",
        _lazy("dpclip.cli.account:show"),
        arguments=_PATH,
    ),
    Command(
        "refund",
        "Give back what a job has reserved and not spent. That ends the job for good.",
        _lazy("dpclip.cli.account:refund"),
        arguments=_PATH | {"--entry": {"type": int, "required": True, "metavar": "N", "help": "as `show` lists it"}},
    ),
    Command(
        "adopt",
        "Charge runs that were made before the account was opened.",
        _lazy("dpclip.cli.account:adopt"),
        arguments=_PATH | {"runs": {"metavar": "RUN", "nargs": "+", "help": "a run's folder, finished or not"}},
    ),
    Command(
        "forget",
        "Keep a person out of all later jobs of a per-unit account, and list those that were charged to them.",
        _lazy("dpclip.cli.account:forget"),
        arguments=_PATH | {"key": {"metavar": "KEY", "help": "the person's key, as the data spells it"}},
    ),
)
COMMANDS = (
    Command("demo", "Teach SigLIP handwritten digits privately, in minutes on a CPU.", _demo, DPConfig, defaults=_DEMO),
    Command("inspect", "Show what train would see. The output is private.", _inspect, DPConfig, only_looks=True),
    Command(
        "plan",
        "Show a run's noise, likely gain and time, before anything is spent.",
        show_plan,
        PlanConfig,
        only_looks=True,
    ),
    Group("account", "Keep one hard cap on all that is spent on a data set.", _ACCOUNT_COMMANDS),
    Command("train", "Fine-tune a model privately, score it and export it.", _train, DPConfig),
    Command("prototypes", "Build a private classifier on a frozen encoder.", _prototypes, PrototypeConfig),
    Command(
        "eval",
        "Score a model on retrieval, on zero-shot classification, or by probes.",
        score,
        EvalConfig,
        {"task": {"metavar": "TASK", "choices": ("retrieval", "zeroshot", "probe"), "help": "one of %(choices)s"}},
    ),
    Command("audit", "Attack a run with canaries, to bound its ε below.", _lazy("dpclip.audit:run_audit"), AuditConfig),
    Command(
        "export",
        "Make a release of a run's latest checkpoint, with the ε of the run so far.",
        _lazy("dpclip.training.export:export_checkpoint"),
        ExportConfig,
        {"folder": {"metavar": "RUN", "help": "a run's folder, finished or not; for ONNX, also a release"}},
    ),
    Command(
        "verify",
        "Recompute a release's ε, and check its card and its files.",
        _lazy("dpclip.release.verify:verify"),
        arguments={
            "model": {"metavar": "MODEL", "help": "a run's model folder, or a Hub id"},
            "--revision": {"help": "a branch, tag or commit on the Hub (default: main)"},
        },
    ),
    Command(
        "review",
        "Write a private page for a privacy officer to sign, with the total of all runs on the data.",
        _lazy("dpclip.runs.review:review"),
        arguments={"run": {"metavar": "RUN", "help": "a finished run's folder"}},
    ),
    Command(
        "push",
        "Verify a release and push it to the Hub, privately by default.",
        _push,
        arguments={
            "folder": {"metavar": "RUN/model", "help": "a run's model folder, or one from `dpclip export`"},
            "--repo": {"required": True, "metavar": "ID", "help": "the Hub id to push to, such as my-org/my-model"},
            "--public": {"action": "store_true", "help": "create a public repository, or push to one"},
            "--dry-run": {"action": "store_true", "help": "verify and list the files, and contact no one"},
            "--accept": {"action": "append", "default": [], "metavar": "CODE", "help": "overrule this refusal"},
        },
    ),
    Command(
        "embed",
        "Write a source's embeddings to a Parquet file, for FAISS or a vector database.",
        _lazy("dpclip.serving.build:build_index"),
        EmbedConfig,
    ),
    Command(
        "search",
        "Search a file of embeddings by texts or an image.",
        _lazy("dpclip.serving.search:search"),
        SearchConfig,
        {"file": {"metavar": "FILE", "help": "a Parquet file that `dpclip embed` wrote"}},
    ),
)
