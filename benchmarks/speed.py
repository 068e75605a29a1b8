"""A private step against a stock non-private transformers + peft step: throughput and peak memory.

Each contender lives in its own process, so that its peak memory is its own. They take steps in turn,
so that a drift in the machine's speed reaches all alike. Both kinds decode and preprocess their pairs.
"""

import argparse
import io
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.data.table import Table
from dpclip.device import start_accelerator, uses_bf16
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import LORA_TARGETS
from dpclip.tables import table
from dpclip.training.learner import Learner

Step = Callable[[], int]  # returns the pairs that it trained on
Contender = tuple[str, int]  # "stock" or "private", and the micro-batch


def load_records(options: argparse.Namespace, config: DPConfig) -> Records:
    if options.data:
        source = open_source(options.data)
        return Records(Table(source.splits[source.training_split(None)]().rows.select(range(options.pairs))), config)
    random, files = np.random.default_rng(0), [io.BytesIO() for _ in range(options.pairs)]
    for file in files:
        Image.fromarray(random.integers(0, 256, (80, 60, 3), dtype=np.uint8)).save(file, "JPEG")
    rows = [{"image": file.getvalue(), "caption": f"a photo of item {i}"} for i, file in enumerate(files)]
    return Records(Table(Dataset.from_list(rows)), config)


def private_step(config: DPConfig, records: Records, folder: Path) -> Step:
    """The trainer's own step: ledger, sampling, grouping, clipping, noise and AdamW."""
    learner = Learner(load_encoder(config.model, image_size=config.image_size), records, config, start_accelerator())
    mechanism = learner.method.mechanism(folder / "ledger.json", insecure_seed=None)
    return lambda: learner.step(mechanism).pairs


def stock_step(config: DPConfig, records: Records, folder: Path) -> Step:
    """Gradient accumulation over the model's own loss. Negatives come from the micro-batch, which is cheapest."""
    encoder, accelerator = load_encoder(config.model, image_size=config.image_size), start_accelerator()
    targets = rf".*\.self_attn\.({'|'.join(LORA_TARGETS)})"
    lora = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_rank, target_modules=targets)
    model = get_peft_model(encoder.model, lora).to(accelerator.device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    size, bf16 = config.micro_batch_size or 1, uses_bf16(accelerator, config.precision)

    def step() -> int:
        for start in range(0, len(records), size):
            rows = range(start, min(start + size, len(records)))
            inputs = encoder.processor(
                text=[records.captions[row][0] for row in rows],
                images=[records.image(row) for row in rows],
                padding="max_length",
                truncation=True,
                return_tensors="pt",
            )
            with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=bf16):
                loss = model(**inputs.to(accelerator.device), return_loss=True).loss
            (loss * len(rows) / len(records)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return len(records)

    return step


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(contender: Contender, options: argparse.Namespace, parent: Connection) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind, micro_batch = contender
    config = DPConfig(
        model=options.model,
        image_size=options.image_size,
        group_size=options.group_size,
        micro_batch_size=micro_batch,
        steps=options.rounds + 1,
        batch_size=options.pairs,
        noise_multiplier=1.0,
    )
    with tempfile.TemporaryDirectory() as folder:
        build = {"stock": stock_step, "private": private_step}[kind]
        step = build(config, load_records(options, config), Path(folder))
        while parent.recv():
            started = time.perf_counter()
            pairs = step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            parent.send((pairs / (time.perf_counter() - started), peak_bytes()))


def measure(
    contenders: list[Contender], options: argparse.Namespace
) -> tuple[dict[Contender, list[float]], dict[Contender, int]]:
    """Each contender's pairs a second in each round after a warm-up, and its peak memory."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for contender in contenders:
        pipes[contender], theirs = context.Pipe()
        context.Process(target=serve, args=(contender, options, theirs), daemon=True).start()
        theirs.close()  # so that a worker's death is an error here, not a hang
    speeds: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    peaks = {}
    for round_number in range(options.rounds + 1):
        for contender in contenders[:: -1 if round_number % 2 else 1]:
            pipes[contender].send(True)
            speed, peaks[contender] = pipes[contender].recv()
            print(f"round {round_number}: {contender[0]} at {contender[1]}: {speed:.2f} pairs/s", file=sys.stderr)
            if round_number:
                speeds[contender].append(speed)
    for pipe in pipes.values():
        pipe.send(False)
    return speeds, peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--data", help="a source with embedded images (default: random pixels, which cost the same)")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--group-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock", type=int, nargs="+", default=[16, 32, 64], help="micro-batches to try")
    parser.add_argument("--private", type=int, nargs="+", default=[32], help="micro-batches to try")
    options = parser.parse_args()
    contenders = [(kind, size) for kind in ("stock", "private") for size in getattr(options, kind)]
    speeds, peaks = measure(contenders, options)

    best = max((c for c in contenders if c[0] == "stock"), key=lambda c: statistics.median(speeds[c]))
    rows = []
    for contender in contenders:
        ratios = [own / stock for own, stock in zip(speeds[contender], speeds[best], strict=True)]
        rows.append(
            [
                contender[0] + (" (best)" if contender == best else ""),
                str(contender[1]),
                f"{statistics.median(speeds[contender]):.2f}",
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                f"{peaks[contender] / 2**30:.2f}",
                f"{peaks[contender] / peaks[best]:.2f}",
            ]
        )
    print(table(["step", "micro-batch", "pairs/s", "throughput ratio", "peak GiB", "memory ratio"], rows))


if __name__ == "__main__":
    main()
