"""An attack on the real training loop, with canaries. `privacy/tradeoff.py` turns its success into a bound on ε."""

import logging
import math
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from dpclip.audit.canaries import GradientCanaries, PairCanaries, PlantedUnits, chance_sampled
from dpclip.config.commands import AuditConfig
from dpclip.data.sources import Data
from dpclip.data.splits import read_splits
from dpclip.methods import Method
from dpclip.models.loading import load_encoder
from dpclip.privacy.accounting import default_delta
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.tradeoff import SIGNIFICANCE, Game, Outcome
from dpclip.runs.folder import RunFolder
from dpclip.training import auto
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import unused_path, write_json
from dpclip.utils.launch import start_accelerator, world_of
from dpclip.utils.tables import table

__all__ = ["AuditConfig", "AuditResult", "run_audit"]
logger = logging.getLogger(__name__)
_GUESSED_SHARE = 0.1  # of the canaries that a step samples
FORMAT_VERSION = 1


@dataclass(frozen=True)
class AuditResult:
    """What `run_audit` returns. It is as private as the data.

    Args:
        epsilon, delta, method, events: As the run states them. ε is None if the settings give no guarantee.
        epsilon_lower_bound: What the attack proves, at 95% confidence.
        ceiling: That bound if every guess were right.
        canary, canaries, guesses, right: The kind of canary, and how many were planted, guessed at and guessed right.

    Example:
        assert not run_audit(config).refuted
    """

    epsilon: float | None
    epsilon_lower_bound: float
    ceiling: float
    delta: float
    method: str
    canary: str
    canaries: int
    guesses: int
    right: int
    events: list[dict[str, Any]]

    @property
    def refuted(self) -> bool:
        """Whether the lower bound is above the stated ε."""
        return self.epsilon is not None and self.epsilon_lower_bound > self.epsilon

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints and `audit.json` holds."""
        verdict = {"refuted": self.refuted, "confidence": 1 - SIGNIFICANCE}
        return {"format_version": FORMAT_VERSION, **verdict, **asdict(self)}

    def __str__(self) -> str:
        rows = [
            ["stated ε", "no guarantee" if self.epsilon is None else str(self.epsilon)],
            [f"lower bound on ε, at {1 - SIGNIFICANCE:.0%} confidence", str(self.epsilon_lower_bound)],
            ["the bound if every guess were right", str(self.ceiling)],
            ["δ", f"{self.delta:.3g}"],
            [f"{self.canary} canaries", str(self.canaries)],
            ["right guesses", f"{self.right} of {self.guesses}"],
        ]
        privacy = "This result is as private as the data: no ε covers it."
        return "\n".join([table(["audit", "value"], rows), "", self._verdict(), privacy])

    def _verdict(self) -> str:
        if self.epsilon is None:
            return "These settings give no guarantee, so there is no claim to refute."
        if self.refuted:
            return (
                "The stated ε is REFUTED. Release nothing trained with these settings. Chance does this to a sound "
                f"run at most once in {1 / SIGNIFICANCE:.0f} audits, so repeat it, and report it if it recurs."
            )
        if self.ceiling <= self.epsilon:
            lower = "--epsilon 1, or with " if self.epsilon > 1 else ""
            return (
                "The stated ε stands, but this audit could not have refuted it. For one that can, "
                f"repeat it with {lower}a lower --delta and more --canaries and --guesses."
            )
        return "The stated ε stands. An audit can refute a claim, but never prove it."


def run_audit(
    config: AuditConfig, model: Any = None, train_dataset: Data | None = None, processing_class: Any = None
) -> AuditResult:
    """Train once with canaries, and write `OUTPUT/private/audit.json`. No model is exported.

    Args:
        config: The run to audit, and its canaries.
        model: As for `DPTrainer`, but an object is copied, so that it never holds what no ledger shows.
        train_dataset, processing_class: As for `DPTrainer`.

    Returns:
        The stated ε, and the lower bound that the attack proves.

    Example:
        print(run_audit(AuditConfig(model="google/siglip-base-patch16-224", data="pairs.parquet", epsilon=1)))
    """
    data = config.data if train_dataset is None else train_dataset
    if data is None:
        raise UserError("Name the training data with --data, or with train_dataset.")
    if config.push_to_hub:
        raise UserError("An audit exports no model, so there is nothing to push. Drop --push-to-hub.")
    if config.account:
        raise UserError("An audit's result has no guarantee, so an account cannot pay for it. Audit on public data.")
    auto.check_settings(config)
    accelerator = start_accelerator()
    world = world_of(accelerator)
    folder = RunFolder.checked(world.on_main(lambda: _new_folder(config.output)), world)
    with ExitStack() as cleanup:
        cleanup.callback(folder.remove_scratch)
        model, processing_class = deepcopy((config.model if model is None else model, processing_class))
        encoder = load_encoder(model, processing_class, config.image_size, how=config)
        config = auto.resolved(config, encoder)
        cache_dir = config.cache_folder or folder.scratch
        records, _ = read_splits(config, data, config.eval_data, cache_dir)
        # Canaries fill slots or leave them empty, so their coins cannot change N, and it needs no noise.
        config = replace(config, declared_units=config.declared_units or len(set(records.unit_keys)))
        engine = Engine(encoder, records, config, accelerator, folder.layer_cache)
        cleanup.callback(engine.feed.close)
        if world.size > 1:
            engine.require_one_run(engine.fingerprints())
        dry_run_step(engine, config)
        canaries = GradientCanaries(engine, config) if config.canary == "gradient" else PairCanaries(engine, config)
        count = len(canaries.pairs)
        guesses = config.guesses or max(1, round(_GUESSED_SHARE * count * chance_sampled(engine.method)))
        if guesses > count:
            raise UserError(f"--guesses is {guesses}, but there are {count} canaries. Use fewer, or more --canaries.")
        game = Game(count, guesses, config.insecure_seed)

        world.on_main(lambda: _claim(folder, cleanup))
        cleanup.callback(folder.remove_caches)
        with explaining(OSError, f"Cannot write to {folder.root}", "Free some space, and audit in a new --output."):
            mechanism = engine.method.mechanism(folder.ledger, config.insecure_seed) if world.is_main else None
            # Only the main process draws pairs, so only its coins count.
            coins = zip(canaries.pairs, game.included, strict=True)
            planted = {pair.unit: [pair] if is_included else [] for pair, is_included in coins}
            engine.units = cast(Any, PlantedUnits(engine.units, engine.method.population, planted))
            logger.info("Auditing %d steps with %d %s canaries.", engine.method.steps, count, config.canary)
            engine.prepare(mechanism, folder.private)
            canaries.watch()
            engine.train(mechanism, title="Auditing")

            def conclude() -> dict[str, Any]:
                result = _result(config, engine.method, cast(Mechanism, mechanism), game.play(canaries.scores()))
                write_json(folder.private / "audit.json", result.to_json())
                logger.info("The result is in %s", folder.private / "audit.json")
                return asdict(result)

            return AuditResult(**world.on_main(conclude))


def _new_folder(output: str | None) -> str:
    if output and any(Path(output).expanduser().glob("*")):
        raise UserError(f"{output} is not empty. An audit overwrites and resumes nothing: choose a new --output.")
    return output or unused_path("runs/audit")


def _claim(folder: RunFolder, cleanup: ExitStack) -> None:
    cleanup.callback(folder.claim().release)


def _result(config: AuditConfig, method: Method, mechanism: Mechanism, outcome: Outcome) -> AuditResult:
    statement = mechanism.statement()
    # A seed voids the guarantee, but this attacker does not use it, so the plan's ε is still a claim to test.
    stated = statement["epsilon"] or method.epsilon_after(method.steps)
    delta = statement["delta"] or default_delta(method.units)
    return AuditResult(
        epsilon=stated if math.isfinite(stated) else None,
        epsilon_lower_bound=outcome.lower_bound(delta),
        ceiling=outcome.ceiling(delta),
        delta=delta,
        method=config.method,
        canary=config.canary,
        events=statement["events"],
        **vars(outcome),
    )
