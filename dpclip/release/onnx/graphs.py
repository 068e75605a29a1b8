"""One tower as an ONNX graph. It is traced and tried on made-up inputs, and says nothing of where it was made."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from tokenizers import Tokenizer
from torch import nn

from dpclip.models.encoder import Encoder, Inputs
from dpclip.models.synthetic import synthetic_inputs
from dpclip.release.onnx import tokens
from dpclip.utils.errors import UserError, explaining

logger = logging.getLogger(__name__)
_OPSET = 18  # the oldest that torch writes, and so the one that most runtimes take
_MOST_BYTES_INSIDE = 2_000_000_000  # an ONNX file holds 2 GiB, its graph included
_MOST_ERROR = 1e-3  # as a share of an embedding's length; rounding gives about 1e-6
_TRIED_TEXTS = (["a"], ["A Red SHIRT,  size 10/12!", "", "Café ΟΔΟΣ 猫"], ["a cat " * 600, "a dog"])
_NOT_EXPORTED = "Nothing was exported. Upgrade torch, onnxscript and onnxruntime, or serve the model with transformers."


@dataclass(frozen=True)
class Graph:
    """A graph's file in the release, and the names of its inputs and of its output."""

    file: str
    inputs: list[str]
    output: str


class _ImageTower(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.family = encoder.model, encoder.family

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        forward = self.model.get_image_features if self.family.text else self.model
        return self.family.pooled(forward(pixel_values=pixels, return_dict=True))


class _TextTower(nn.Module):
    """It first mends the ways in which a caller's tokens may differ from training's, since none would give an error."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.family = encoder.model, encoder.family
        tokenizer = encoder.processor.tokenizer
        self.window, self.pad = tokenizer.model_max_length, tokenizer.pad_token_id
        last = tokenizer("a")["input_ids"][-1]
        self.end = last if last == tokenizer.eos_token_id else None

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if self.family.text == "padded":
            rest = ids.shape[0], self.window - ids.shape[1]
            ids = torch.cat([ids, ids.new_full(rest, self.pad)], 1)
            mask = None if mask is None else torch.cat([mask, mask.new_zeros(rest)], 1)
        if self.end is not None:  # transformers.js cuts it off a long text, and a tower may pool there
            is_last = torch.arange(ids.shape[1]) == self.window - 1
            ids = ids.masked_fill(is_last & ((ids == self.end).sum(1, keepdim=True) == 0), self.end)
        ids = ids.masked_fill(ids >= self.model.config.text_config.vocab_size, 0)  # as `Encoder.tokenised` does
        return self.family.pooled(self.model.get_text_features(input_ids=ids, attention_mask=mask, return_dict=True))


def write(encoder: Encoder, side: str, folder: Path) -> Graph:
    """Write one tower into the release in `folder`, and refuse it unless ONNX Runtime gives torch's embeddings."""
    logger.info("Converting the %s tower to ONNX.", side)
    inputs = synthetic_inputs(encoder, side, 2)  # a size of 1 would be taken as fixed
    free = {0: "batch_size"}
    if side == "text":
        inputs = {name: tensor[:, :5].contiguous() for name, tensor in inputs.items()}
        free[1] = "sequence_length"
        if encoder.family.text == "causal":
            del inputs["attention_mask"]
    name = {"image": "vision_model", "text": "text_model"}[side] if encoder.has_text else "model"
    output = f"{side}_embeds" if "image" in encoder.family.projections else "pooler_output"
    graph = Graph(f"onnx/{name}.onnx", list(inputs), output)
    failing = torch.onnx.OnnxExporterError, f"torch cannot convert the {side} tower of {encoder.family.title}"
    with explaining(*failing, _NOT_EXPORTED), _quietly():
        program = torch.onnx.export(
            (_TextTower if side == "text" else _ImageTower)(encoder).eval(),
            tuple(inputs.values()),
            input_names=graph.inputs,
            output_names=[graph.output],
            dynamic_shapes=(free,) * len(inputs),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    _save(program.model, folder / graph.file)
    del program
    _require_agreement(encoder, side, graph, folder)
    return graph


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own insides, such as operators of torchvision that no tower has."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restoring:
        for library in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restoring.callback(library.setLevel, library.level)
            library.setLevel(logging.ERROR)
        yield


def _save(model: ir.Model, path: Path) -> None:
    """Drop all notes first. The exporter gives each node a stack trace, with this machine's paths and user names."""
    graphs: list[Any] = [*model.graphs(), *model.functions.values()]
    nodes = [node for graph in graphs for node in graph]
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    path.parent.mkdir(exist_ok=True)
    ir.save(model, path, external_data=f"{path.name}_data" if size > _MOST_BYTES_INSIDE else None)


@torch.no_grad()
def _require_agreement(encoder: Encoder, side: str, graph: Graph, folder: Path) -> None:
    failing = Exception, f"ONNX Runtime cannot run the {side} tower", _NOT_EXPORTED  # its errors share no base class
    with explaining(*failing):
        session = onnxruntime.InferenceSession(folder / graph.file, providers=["CPUExecutionProvider"])
    for own, served in _trials(encoder, side, folder):
        expected = encoder.embed(side, own).numpy()
        with explaining(*failing):
            [found] = session.run(None, {name: served[name].numpy() for name in graph.inputs})
        error = (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error <= _MOST_ERROR:
            raise UserError(f"In ONNX, the {side} embeddings differ from torch's by {error:.2%}. {_NOT_EXPORTED}")


def _trials(encoder: Encoder, side: str, folder: Path) -> Iterator[tuple[Inputs, Inputs]]:
    """Yield torch's inputs and the graph's, of other sizes than were traced. Texts go through the saved tokenizer."""
    if side == "image":
        for size in (1, 3):
            inputs = synthetic_inputs(encoder, side, size)
            yield inputs, inputs
        return
    tokenizer = Tokenizer.from_file(str(folder / tokens.FILE_NAME))
    for texts in _TRIED_TEXTS:
        rows = tokenizer.encode_batch(texts)
        served = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
        yield encoder.text_inputs(texts), {name: torch.tensor(values) for name, values in served.items()}
