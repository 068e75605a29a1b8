"""The commands that only call the library. One with logic of its own has a file of its own."""

from dpclip.cli.command import Command, Report
from dpclip.config import DPConfig
from dpclip.config.audit import AuditConfig
from dpclip.config.prototypes import PrototypeConfig
from dpclip.config.release import ExportConfig


def _train(config: DPConfig) -> Report:
    from dpclip.training.trainer import DPTrainer

    return DPTrainer(args=config).train()


def _prototypes(config: PrototypeConfig) -> Report:
    from dpclip.prototypes import build_prototypes

    return build_prototypes(args=config)


def _audit(config: AuditConfig) -> Report:
    from dpclip.audit import run_audit

    return run_audit(config)


def _export(folder: str, config: ExportConfig) -> Report:
    from dpclip.training.checkpoint_export import export_checkpoint

    return export_checkpoint(folder, config)


def _verify(model: str, revision: str | None) -> Report:
    from dpclip.release.verify import verify

    return verify(model, revision)


def _push(folder: str, repo: str, public: bool, dry_run: bool) -> Report:
    from dpclip.release.push import push

    return push(folder, repo, public=public, dry_run=dry_run)


TRAIN = Command("train", "Fine-tune a model privately, score it and export it.", _train, DPConfig)
PROTOTYPES = Command("prototypes", "Build a private classifier, with no training.", _prototypes, PrototypeConfig)
AUDIT = Command("audit", "Attack a run with canaries, for a lower bound on its ε.", _audit, AuditConfig)
EXPORT = Command(
    "export",
    "Make a release of a run's latest checkpoint, with the ε of the run so far.",
    _export,
    ExportConfig,
    {"folder": {"metavar": "RUN", "help": "a run's folder; the run may be finished, stopped or going on"}},
)
VERIFY = Command(
    "verify",
    "Recompute a release's ε, and check its card and its files.",
    _verify,
    arguments={
        "model": {"metavar": "MODEL", "help": "a run's model folder, or a Hub id"},
        "--revision": {"help": "a branch, tag or commit on the Hub (default: main)"},
    },
)
PUSH = Command(
    "push",
    "Verify a release and push it to the Hub, privately by default.",
    _push,
    arguments={
        "folder": {"metavar": "RUN/model", "help": "a run's model folder, or one from `dpclip export`"},
        "--repo": {"required": True, "metavar": "ID", "help": "the Hub id to push to, such as my-org/my-model"},
        "--public": {"action": "store_true", "help": "create a public repository, or push to one"},
        "--dry-run": {"action": "store_true", "help": "verify and list the files, and contact no one"},
    },
)
