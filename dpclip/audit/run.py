"""One audit, from the settings to the bound."""

import logging
import math
import uuid
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, cast

from dpclip.audit.canaries import Canaries, PlantedUnits, chance_of_being_sampled
from dpclip.audit.gradients import GradientCanaries
from dpclip.audit.mismatches import MismatchedPairs
from dpclip.audit.result import AuditResult
from dpclip.config.commands import AuditConfig
from dpclip.data.sources import Data
from dpclip.data.splits import read_splits
from dpclip.models.loading import load_encoder
from dpclip.privacy.accounting import default_delta
from dpclip.privacy.audit import Game
from dpclip.privacy.mechanism import Mechanism
from dpclip.training import auto, identity
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine
from dpclip.training.preflight import check_settings, require_fitting
from dpclip.training.run_folder import RunFolder
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import write_json

logger = logging.getLogger(__name__)
_KINDS: dict[str, type[Canaries]] = {"gradient": GradientCanaries, "pair": MismatchedPairs}
_GUESSED_SHARE = 0.1  # of the canaries that a step samples


def run_audit(
    config: AuditConfig, model: Any = None, train_dataset: Data | None = None, processing_class: Any = None
) -> AuditResult:
    """Train once with canaries, and write `OUTPUT/private/audit.json`. No model is exported.

    Args:
        config: The run to audit, and its canaries.
        model: As for `DPTrainer`, but an object is copied, so that it never holds what no ledger shows.
        train_dataset, processing_class: As for `DPTrainer`.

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
    check_settings(config)
    accelerator = start_accelerator()
    world = world_of(accelerator)
    folder = RunFolder(*world.on_main(lambda: [_new_folder(config.output), uuid.uuid4().hex]))
    world.on_main(lambda: folder.check(resume=False))
    with ExitStack() as cleanup:
        cleanup.callback(folder.remove_scratch)
        model, processing_class = deepcopy((config.model if model is None else model, processing_class))
        encoder = load_encoder(model, processing_class, config.image_size, how=config)
        config = auto.resolved(config, encoder)
        require_fitting(config, encoder)
        cache_dir = config.cache_folder or folder.scratch
        records, _ = read_splits(config, data, config.eval_data, cache_dir)
        # Canaries fill slots or leave them empty, so their coins cannot change N, and it needs no noise.
        config = replace(config, declared_units=config.declared_units or len(set(records.unit_keys)))
        engine = Engine(encoder, records, config, accelerator, folder.layer_cache)
        cleanup.callback(engine.feed.close)
        if world.size > 1:
            identity.require_one_run(engine, config, identity.fingerprints(engine))
        dry_run_step(engine, config)
        canaries = _KINDS[config.canary](engine, config)
        game = Game(len(canaries.pairs), _guesses(canaries), config.insecure_seed)

        world.on_main(lambda: _claim(folder, cleanup))
        cleanup.callback(folder.remove_caches)
        with explaining(OSError, f"Cannot write to {folder.root}", "Free some space, and audit in a new --output."):
            mechanism = engine.method.mechanism(folder.ledger, config.insecure_seed) if world.is_main else None
            _train(canaries, game, mechanism, folder)
            return AuditResult(**world.on_main(lambda: _conclude(canaries, game, cast(Mechanism, mechanism), folder)))


def _new_folder(output: str | None) -> str:
    if output is None:
        return next(name for number in count(1) if not Path(name := f"runs/audit-{number}").exists())
    if any(Path(output).expanduser().glob("*")):
        raise UserError(f"{output} is not empty. An audit overwrites and resumes nothing: choose a new --output.")
    return output


def _claim(folder: RunFolder, cleanup: ExitStack) -> None:
    cleanup.callback(folder.claim(resume=False).release)


def _guesses(canaries: Canaries) -> int:
    planted = len(canaries.pairs)
    default = max(1, round(_GUESSED_SHARE * planted * chance_of_being_sampled(canaries.engine)))
    guesses = canaries.config.guesses or default
    if guesses > planted:
        raise UserError(f"--guesses is {guesses}, but there are {planted} canaries. Use fewer, or more --canaries.")
    return guesses


def _train(canaries: Canaries, game: Game, mechanism: Mechanism | None, folder: RunFolder) -> None:
    """Only the main process draws pairs, so only its coins count."""
    engine, steps = canaries.engine, canaries.engine.method.steps
    planted = {pair.unit: [pair] if heads else [] for pair, heads in zip(canaries.pairs, game.included, strict=True)}
    engine.units = cast(Any, PlantedUnits(engine.units, engine.method.population, planted))
    logger.info("Auditing %d steps with %d %s canaries.", steps, len(planted), canaries.config.canary)
    engine.prepare(mechanism, folder.private)
    canaries.watch()
    engine.train(mechanism, title="Auditing")


def _conclude(canaries: Canaries, game: Game, mechanism: Mechanism, folder: RunFolder) -> dict[str, Any]:
    method, statement = canaries.engine.method, mechanism.statement()
    # A seed voids the guarantee, but this attacker does not use it, so the plan's ε is still a claim to test.
    stated = statement["epsilon"] or method.epsilon_after(method.steps)
    delta = statement["delta"] or default_delta(method.units)
    outcome = game.play(canaries.scores())
    result = AuditResult(
        epsilon=stated if math.isfinite(stated) else None,
        epsilon_lower_bound=outcome.lower_bound(delta),
        ceiling=outcome.ceiling(delta),
        delta=delta,
        method=canaries.config.method,
        canary=canaries.config.canary,
        events=statement["events"],
        **vars(outcome),
    )
    path = folder.private / "audit.json"
    write_json(path, result.to_json())
    logger.info("The result is in %s", path)
    return vars(result)
