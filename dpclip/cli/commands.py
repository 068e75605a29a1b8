"""The commands that only call the library. One with logic of its own has a file of its own."""

from collections.abc import Callable
from pkgutil import resolve_name

from dpclip.cli.command import Command, Report
from dpclip.config import DPConfig
from dpclip.config.commands import AuditConfig, EmbedConfig, ExportConfig, PrototypeConfig, SearchConfig


def _train(config: DPConfig) -> Report:
    from dpclip.training.trainer import DPTrainer

    return DPTrainer(args=config).train()


def _prototypes(config: PrototypeConfig) -> Report:
    from dpclip.prototypes import build_prototypes

    return build_prototypes(args=config)


def _imported_late(name: str) -> Callable[..., Report]:
    return lambda *arguments: resolve_name(name)(*arguments)


_audit = _imported_late("dpclip.audit:run_audit")
TRAIN = Command("train", "Fine-tune a model privately, score it and export it.", _train, DPConfig)
PROTOTYPES = Command("prototypes", "Build a private classifier on a frozen encoder.", _prototypes, PrototypeConfig)
AUDIT = Command("audit", "Attack a run with canaries, for a lower bound on its ε.", _audit, AuditConfig)
EXPORT = Command(
    "export",
    "Make a release of a run's latest checkpoint, with the ε of the run so far.",
    _imported_late("dpclip.training.checkpoint_export:export_checkpoint"),
    ExportConfig,
    {"folder": {"metavar": "RUN", "help": "a run's folder; the run may be finished, stopped or going on"}},
)
VERIFY = Command(
    "verify",
    "Recompute a release's ε, and check its card and its files.",
    _imported_late("dpclip.release.verify:verify"),
    arguments={
        "model": {"metavar": "MODEL", "help": "a run's model folder, or a Hub id"},
        "--revision": {"help": "a branch, tag or commit on the Hub (default: main)"},
    },
)
EMBED = Command(
    "embed",
    "Write a source's embeddings to a Parquet file, for FAISS or a vector database.",
    _imported_late("dpclip.serving.embed:embed"),
    EmbedConfig,
)
SEARCH = Command(
    "search",
    "Try a text or an image as a query on a file of embeddings.",
    _imported_late("dpclip.serving.search:search"),
    SearchConfig,
    {"file": {"metavar": "FILE", "help": "a Parquet file that `dpclip embed` wrote"}},
)
PUSH = Command(
    "push",
    "Verify a release and push it to the Hub, privately by default.",
    _imported_late("dpclip.release.push:push"),
    arguments={
        "folder": {"metavar": "RUN/model", "help": "a run's model folder, or one from `dpclip export`"},
        "--repo": {"required": True, "metavar": "ID", "help": "the Hub id to push to, such as my-org/my-model"},
        "--public": {"action": "store_true", "help": "create a public repository, or push to one"},
        "--dry-run": {"action": "store_true", "help": "verify and list the files, and contact no one"},
        "--accept": {
            "action": "append",
            "default": [],
            "metavar": "CODE",
            "help": "go ahead despite the refusal with this code; may be repeated",
        },
    },
)
