"""Running a comparison's trials, over one cache."""

import logging
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from dpclip.comparison import storage
from dpclip.comparison.bench import Bench
from dpclip.comparison.paid import PaidSweep
from dpclip.comparison.scores import image_scores, score_name
from dpclip.comparison.summary import Comparison, PaidComparison
from dpclip.comparison.trials import PUBLIC_ALONE, Trial, trials
from dpclip.config.compare import CompareConfig
from dpclip.methods.anchored.banks import public_records
from dpclip.runs.accounts import Payment
from dpclip.training.run_folder import RunFolder
from dpclip.training.scoring import Scorer
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder
from dpclip.utils.refusals import record_accepted

logger = logging.getLogger(__name__)
_WARNING = (
    "A sweep spends privacy. Its scores have no guarantee, and no ledger shows a choice that rests on them. "
    "Compare on public data, or pay for the sweep with --account and --share."
)


def compare(config: CompareConfig) -> Comparison | PaidComparison:
    """Run the trials that `OUTPUT/private/comparison.json` lacks, and write the table and the plot beside it.

    With an `account`, the trials share its `share`, and the result is a `PaidComparison`.

    Args:
        config: What the trials share, and what they vary. It must have `data`, `output` and data to score on.

    Example:
        config = CompareConfig(model="google/siglip-base-patch16-224", data="public/", output="runs/sweep")
        print(compare(config))
    """
    if config.data is None or config.output is None:
        raise UserError("Name the training data with --data, and a folder for the results with --output.")
    folder = RunFolder(config.output, uuid.uuid4().hex)
    private = folder.private
    config = replace(config, cache_dir=config.cache_dir or str(private / "cache"))
    config = storage.as_begun(config, private / storage.FILE_NAME)
    wanted, payment, accelerator = trials(config), Payment.of(config), start_accelerator()
    world = world_of(accelerator)
    if not payment:
        logger.warning(_WARNING)
    with ExitStack() as cleanup:
        make_private_folder(private)
        world.on_main(lambda: _claim(folder, cleanup))
        cleanup.callback(folder.remove_scratch)
        bench = Bench(config, wanted[-1].config, accelerator, make_private_folder(folder.scratch))
        world.on_main(lambda: record_accepted(private, config.accept))
        comparison = PaidSweep(bench, wanted, payment, private).run() if payment else _exactly(bench, wanted, private)
        world.on_main(lambda: _publish(comparison))
    return comparison


def _exactly(bench: Bench, wanted: list[Trial], private: Path) -> Comparison:
    untrained, data, path = bench.untrained, bench.eval_set, private / storage.FILE_NAME
    embeddings = Scorer(untrained, data, untrained.config).embeddings()
    base_scores = image_scores(data, embeddings, untrained.world)
    base = {"score": score_name(data, embeddings), "base": float(base_scores.mean())}
    stored = untrained.world.on_main(lambda: storage.resume(path, bench.identity, base))
    for number, trial in enumerate(wanted, start=1):
        if not any(trial.name.items() <= run.items() for run in stored["runs"]):
            stored["runs"].append(trial.name | _run(bench, trial, base_scores))
            untrained.world.on_main(lambda: storage.write(path, stored))
            logger.info("%d of %d: %s", number, len(wanted), stored["runs"][-1])
    runs = [run for trial in wanted for run in stored["runs"] if trial.name.items() <= run.items()]
    return Comparison(stored["score"], stored["base"], runs, private)


def _run(bench: Bench, trial: Trial, base_scores: torch.Tensor) -> dict[str, float]:
    public = public_records(bench.config, bench.scratch) if trial.label == PUBLIC_ALONE else None
    engine, seed = bench.engine(trial.config, public), trial.config.insecure_seed
    engine.plan_for(engine.method.count.drawn(seed))
    with ExitStack() as cleanup:
        cleanup.callback(engine.feed.close)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch)))
        mechanism = engine.method.mechanism(folder / "ledger.json", seed) if engine.world.is_main else None
        engine.prepare(mechanism, folder)
        engine.train(mechanism, title=trial.label)
    scores = image_scores(bench.eval_set, Scorer(engine, bench.eval_set, trial.config).embeddings(), engine.world)
    error = (scores - base_scores).std().nan_to_num() / len(scores) ** 0.5
    return engine.world.on_main(lambda: {"score": float(scores.mean()), "paired_error": float(error)})


def _claim(folder: RunFolder, cleanup: ExitStack) -> None:
    cleanup.callback(folder.lock().release)
    folder.remove_leftovers()


def _publish(comparison: Comparison | PaidComparison) -> None:
    is_exact = isinstance(comparison, Comparison)
    text = f"{comparison.table()}\n\n{_WARNING}" if is_exact else str(comparison)
    (comparison.folder / "comparison.md").write_text(f"{text}\n", encoding="utf-8")
    if isinstance(comparison, Comparison):
        comparison.save_plot(comparison.folder / "comparison.png")
