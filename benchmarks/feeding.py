"""Images a second for each core in a whole private run of a tiny model, against a stock DataLoader.

With `--scores-of MODEL --data SOURCE`, it shows instead what training's reduced decoding does to a real model's scores.
"""

import argparse
import io
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import coco_shape
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from workloads import Workload

from dpclip import DPConfig, DPTrainer
from dpclip.config import EvalConfig
from dpclip.data.units import Pair
from dpclip.encoding.pixels import Decoder
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.ranking import retrieval_ranks
from dpclip.models.loading import load_encoder
from dpclip.utils.tables import table

STOCK_IMAGES = 320  # before the run, and again after it


def stock_seconds(images: list[bytes], processor: Any) -> float:
    """With no model and no tokenizer. Workers would add cores, and not speed for each."""

    def collate(files: list[bytes]) -> Any:
        return processor([Image.open(io.BytesIO(file)).convert("RGB") for file in files], return_tensors="pt")

    started = time.process_time()
    for _ in DataLoader(images, 32, collate_fn=collate):  # type: ignore[arg-type]
        pass
    return time.process_time() - started


def feed_seconds(data: Path, processor: Any) -> float:
    """For the stock loader's work alone, on as many of the run's images."""
    records = HeldOut.of(EvalConfig(data=str(data))).records
    decoder, started = Decoder(records, processor, reduces=True), time.process_time()
    for rows in torch.arange(STOCK_IMAGES).mul(coco_shape.CAPTIONS_AN_IMAGE).split(32):
        pairs = tuple(Pair(0, row, "", 0) for row in rows.tolist())
        decoder.finished(pairs, decoder[pairs])
    return time.process_time() - started


def speeds(images: int, folder: Path) -> str:
    torch.set_num_threads(1)
    coco_shape.write_parquet(data := folder / "train.parquet", images)
    tiny = Workload("siglip-tiny-32", images).encoder(DPConfig())
    processor = transformers.SiglipProcessor(tiny.image_processor, tiny.processor.tokenizer)
    stock = partial(stock_seconds, list(map(coco_shape.jpeg, range(STOCK_IMAGES))), tiny.image_processor)
    config = DPConfig(method="gcl", output=str(folder / "run"), epsilon=8, unit_column="cocoid")
    before, started = stock(), time.process_time()
    trainer = DPTrainer(tiny.model, config, str(data), processing_class=processor)
    marks = [time.process_time()]
    trainer.train()
    whole, after = time.process_time() - started, stock()
    pairs = sum(json.loads(line).get("pairs", 0) for line in (folder / "run/private/steps.jsonl").open())
    own, other = pairs / whole, 2 * STOCK_IMAGES / (before + after)
    alone = STOCK_IMAGES / feed_seconds(data, tiny.image_processor)
    found = {"stock DataLoader alone": other, "dpclip's feed alone": alone, "whole private run": own}
    rows = [[name, f"{speed:.0f}", f"{speed / other:.2f}"] for name, speed in found.items()]
    note = f"{pairs:,} pairs in {whole:.0f} s, of which {marks[0] - started:.0f} s read the data"
    return f"{table(['', 'images a CPU second', 'ratio'], rows)}\n{note}"


@torch.no_grad()
def scores(model: str, data: str) -> str:
    encoder, records = load_encoder(model), HeldOut.of(EvalConfig(data=data)).records
    rows = list({key: row for row, key in enumerate(records.image_keys)}.values())
    place = {records.image_keys[row]: number for number, row in enumerate(rows)}
    owners = torch.tensor(
        [place[key] for key, own in zip(records.image_keys, records.captions, strict=True) for _ in own]
    )
    texts = torch.cat([encoder.embed("text", encoder.text_inputs(own)) for own in records.captions])
    found, lines = [], []
    for reduces in (False, True):
        decoder = Decoder(records, encoder.image_processor, reduces=reduces)
        found.append(torch.cat([encoder.embed("image", decoder.inputs(Pair(0, row, "", 0))) for row in rows]))
        ranks = retrieval_ranks(texts, found[-1], owners)
        hits = [f"{int((own < k).sum())} of {len(own)}" for own in ranks.values() for k in (1, 5, 10)]
        lines.append(["reduced" if reduces else "whole", *hits])
    cosines, changed = torch.cosine_similarity(found[0], found[1]), int((found[0] != found[1]).any(1).sum())
    header = ["decoding", *(f"{side} recall@{k}" for side in ranks for k in (1, 5, 10))]
    return (
        f"{table(header, lines)}\n{changed} images differ; mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--scores-of", metavar="MODEL")
    parser.add_argument("--data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(
            scores(arguments.scores_of, arguments.data)
            if arguments.scores_of
            else speeds(arguments.images, Path(folder))
        )


if __name__ == "__main__":
    main()
