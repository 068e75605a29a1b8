"""Methods, budgets and seeds side by side on one data set. No model is exported."""

import logging
import uuid
from contextlib import ExitStack
from dataclasses import replace

from dpclip.comparison.paid import PaidSweep
from dpclip.comparison.summary import Comparison, PaidComparison
from dpclip.comparison.sweep import Sweep, as_begun
from dpclip.comparison.trials import trials as list_trials
from dpclip.config.compare import CompareConfig
from dpclip.runs.accounts import Payment
from dpclip.runs.folder import RunFolder, record_accepted
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder
from dpclip.utils.launch import start_accelerator, world_of

__all__ = ["CompareConfig", "Comparison", "PaidComparison", "compare"]
logger = logging.getLogger(__name__)
_WARNING = (
    "A sweep spends privacy. Its scores have no guarantee, and no ledger shows a choice that rests on them. "
    "Compare on public data, or pay for the sweep with --account and --share."
)


def compare(config: CompareConfig) -> Comparison | PaidComparison:
    """Run the trials that `OUTPUT/private/comparison.json` lacks, and write the table and the plot beside it.

    Args:
        config: What the trials share, and what they vary. It must have `data`, `output` and data to score on.

    Returns:
        A `Comparison` or, with an `account`, whose `share` the trials divide, a `PaidComparison`.

    Example:
        config = CompareConfig(model="google/siglip-base-patch16-224", data="public/", output="runs/sweep")
        print(compare(config))
    """
    if config.data is None or config.output is None:
        raise UserError("Name the training data with --data, and a folder for the results with --output.")
    folder = RunFolder(config.output, uuid.uuid4().hex)
    config = as_begun(replace(config, cache_dir=config.cache_dir or str(folder.private / "cache")), folder)
    wanted, accelerator = list_trials(config), start_accelerator()
    world = world_of(accelerator)
    if Payment.of(config) is None:
        logger.warning(_WARNING)
    with ExitStack() as cleanup:

        def claim() -> None:
            cleanup.callback(folder.lock().release)
            folder.remove_leftovers()

        world.on_main(claim)
        make_private_folder(folder.private)  # a node may have a disk of its own
        make_private_folder(folder.scratch)
        cleanup.callback(folder.remove_scratch)
        sweep = Sweep(config, wanted[-1].config, accelerator, folder)
        world.on_main(lambda: record_accepted(folder.private, config.accept))
        comparison = PaidSweep(sweep, wanted).run() if config.account else sweep.run_exactly(wanted)
        world.on_main(lambda: _write_table(comparison))
    return comparison


def _write_table(comparison: Comparison | PaidComparison) -> None:
    text = str(comparison)
    if isinstance(comparison, Comparison):
        text = f"{comparison.table()}\n\n{_WARNING}"
        comparison.save_plot(comparison.folder / "comparison.png")
    (comparison.folder / "comparison.md").write_text(f"{text}\n", encoding="utf-8")
