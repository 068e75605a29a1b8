"""The kinds of training step that the benchmarks compare. Each decodes and preprocesses its pairs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from contest import Step
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from workloads import Workload

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.models.encoder import Encoder, Inputs
from dpclip.training.engine import Engine
from dpclip.utils.devices import default_workers, keeping_freed_memory, uses_bf16
from dpclip.utils.launch import start_accelerator


def private(workload: Workload, config: DPConfig, folder: Path) -> Step:
    """Return the trainer's own step: ledger, sampling, grouping, clipping, noise and AdamW."""
    engine = Engine(workload.encoder(config), workload.records(config), config, start_accelerator(), folder)
    mechanism = engine.method.mechanism(folder / "ledger.json", insecure_seed=None)
    engine.prepare(mechanism, folder)

    def sizes() -> Iterator[int]:
        with keeping_freed_memory(engine.world.device):  # as in `Engine.train`
            while True:
                yield engine.step(mechanism).pairs

    return sizes().__next__


def stock(workload: Workload, config: DPConfig, folder: Path, *, opacus: bool = False) -> Step:
    """Return a step of transformers and peft, with gradient accumulation.

    Negatives come from the micro-batch, which is cheapest. With `opacus`, each pair's share of that gradient is clipped
    and noised, which gives no valid ε.
    """
    encoder, records, accelerator = workload.encoder(config), workload.records(config), start_accelerator()
    model = _trainable(encoder, config).to(accelerator.device).train()
    optimizer: Any = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    if opacus:
        model = GradSampleModule(model, strict=False)
        optimizer = DPOptimizer(optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=len(records))
    batches, bf16 = _batches(encoder, records, config, accelerator.device), uses_bf16(accelerator, config.precision)

    def step() -> int:
        for number, inputs in enumerate(batches, start=1):
            inputs = {name: tensor.to(accelerator.device, non_blocking=True) for name, tensor in inputs.items()}
            with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=bf16):
                loss = model(**inputs, return_loss=True).loss
            (loss / len(batches)).backward()
            last = number == len(batches)
            if opacus:
                optimizer.signal_skip_step(not last)
            if opacus or last:
                optimizer.step()
                optimizer.zero_grad()
        return len(records)

    return step


def _trainable(encoder: Encoder, config: DPConfig) -> Any:
    model = encoder.model
    if config.tune == "full":
        return model.requires_grad_(True)
    if config.tune == "head":
        model.requires_grad_(False)
        for head in encoder.family.projections.values():
            model.get_submodule(head).requires_grad_(True)
        return model
    depth = model.config.text_config.num_hidden_layers
    layers = "|".join(map(str, range(depth - (config.last_layers or depth), depth)))
    targets = rf".*\.layers\.({layers})\.self_attn\.(q|k|v|out)_proj"
    return get_peft_model(model, LoraConfig(r=config.lora_rank, lora_alpha=config.lora_rank, target_modules=targets))


def _batches(encoder: Encoder, records: Records, config: DPConfig, device: torch.device) -> DataLoader[Any]:
    padding = "max_length" if encoder.family.text == "padded" else "longest"  # the shortest that each model allows

    def collate(rows: list[int]) -> Inputs:
        captions = [records.captions[row][0] for row in rows]
        texts = encoder.processor.tokenizer(captions, padding=padding, truncation=True, return_tensors="pt")
        return {**texts, **encoder.processor.image_processor(list(map(records.image, rows)), return_tensors="pt")}

    rows: Any = range(len(records))
    workers = default_workers(device)
    return DataLoader(
        rows,
        config.micro_batch_size,
        collate_fn=collate,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
    )
