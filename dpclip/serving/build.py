"""`dpclip embed`: write a source's embeddings to an index, or bring one up to date."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from pyarrow import compute

from dpclip.config import flag
from dpclip.config.serving import EmbedConfig
from dpclip.data.columns import image_column, is_text
from dpclip.data.pair_checks import markup_refusals
from dpclip.data.records import Records
from dpclip.data.sources import Data, open_source
from dpclip.data.table import Table
from dpclip.serving.index import model_for, require_same_tower
from dpclip.serving.index_file import IndexFile
from dpclip.serving.model import Model
from dpclip.serving.update import Embedded, Update, state_of
from dpclip.utils import progress
from dpclip.utils.devices import keeping_freed_memory
from dpclip.utils.errors import UserError, refuse
from dpclip.utils.launch import start_accelerator, world_of

logger = logging.getLogger(__name__)
_AT_ONCE = {"image": 256, "text": 4096}  # for each process


def build_index(config: EmbedConfig, data: Data | None = None) -> Embedded:
    """Embed each image or each caption, as `dpclip embed` does. Under a launcher, every process embeds a share.

    Args:
        config: The model, the source and the index.
        data: In place of `config.data`: a `Dataset`, a `DataFrame` or a list of dicts.

    Returns:
        The index's path and size. A new one has mode 0600. It changes whole or not at all.

    Example:
        build_index(EmbedConfig(model="runs/mine/model", data="shop.csv", keep="sku", output="index.parquet"))
    """
    if (data := config.data if data is None else data) is None or config.output is None:
        raise UserError("Name a source with --data, and a new .parquet file with --output.")
    world = world_of(start_accelerator(spends=False))
    path = Path(config.output).expanduser()
    if os.path.lexists(path) and not config.append:
        raise UserError(f"{path} exists, and nothing is overwritten. Add --append, or choose another --output.")
    with ExitStack() as files:
        before = state_of(path)
        old = files.enter_context(closing(IndexFile(path))) if before else None
        side, model = _side_and_model(config, old, world.device)
        source = open_source(data, config.cache_folder, replace(config, side=side))
        split = source.training_split(config.split)
        if len(source.splits) > 1:
            logger.info("Embedding the split %r. --split names another.", split)
        table = source.splits[split]()
        records = Records(_with_images(table, config) if side == "image" else table, config)
        refuse(markup_refusals(records) if side == "text" else (), config.accept)

        update = Update(config, side, model, path, before, old)
        inputs = world.on_main(partial(update.start, records, files))
        embed = model.embed_texts if side == "text" else partial(model.embed_read, records.image)
        starts = range(0, len(inputs), _AT_ONCE[side] * world.size)
        with keeping_freed_memory(world.device):
            for start in progress.bar(starts, f"Encoding {side}s", leave=False, delay=2, disable=not world.is_main):
                some = inputs[start : start + starts.step]
                vectors = world.gather(torch.from_numpy(embed(some[world.share(len(some))]))).numpy()
                world.on_main(partial(update.add, vectors))
        world.on_each(records.require_reachable)  # or --prune would remove what the storage has lost for now
        return Embedded(**world.on_main(update.finish))


def _with_images(table: Table, config: EmbedConfig) -> Table:
    """Leave out the rows that name no image, such as a shop's variants. Training must refuse those."""
    if (column := image_column(table, config)) is None:
        return table
    cells = table.column(column)
    if is_text(cells.type):
        cells = compute.match_substring_regex(cells.cast(pa.large_string()), r"\S").fill_null(False)
    is_filled = (cells if cells.type == pa.bool_() else cells.is_valid()).to_pylist()
    rows = range(len(is_filled)) if table.selected is None else table.selected
    if len(filled := [row for row in rows if is_filled[row]]) in (0, len(rows)):
        return table
    logger.warning("%d rows name no image, and are left out.", len(rows) - len(filled))
    return replace(table, selected=filled)


def _side_and_model(config: EmbedConfig, old: IndexFile | None, device: torch.device) -> tuple[str, Model]:
    """What is not given comes from the earlier index."""
    chosen = {"side": config.side or "image", "long_text": config.long_text or "windows"}
    for name in chosen if old else ():
        given, stored = getattr(config, name), getattr(old and old.about, name)
        if given and stored and given != stored:
            raise UserError(f"{config.output} was made with {flag(name)} {stored}. Drop that flag, or use a new file.")
        chosen[name] = stored or chosen[name]
    settings = {name: getattr(config, name) for name in ("revision", "allow_bin", "image_size", "micro_batch_size")}
    settings["long_text"] = chosen["long_text"]
    if old:
        require_same_tower(model := model_for(old.about, config.model, device, **settings), old)
    else:
        model = Model(config.model, device, **settings)  # type: ignore[arg-type]
    if chosen["side"] == "text":
        model.embed_texts([])  # which refuses a model with no text tower
    return chosen["side"], model
