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


class _Tower(nn.Module):
    """One side of `Encoder.embed`, for inputs by position."""

    def __init__(self, encoder: Encoder, side: str) -> None:
        super().__init__()
        self.model, self.encoder, self.side = encoder.model, encoder, side

    def forward(self, first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        family = self.encoder.family
        if self.side == "image":
            forward = self.model.get_image_features if self.encoder.has_text else self.model
            return family.pooled(forward(pixel_values=first, return_dict=True))
        if family.text == "padded":  # in the graph, since a caller who pads less would get no error
            tokenizer = self.encoder.processor.tokenizer
            rest = first.shape[0], tokenizer.model_max_length - first.shape[1]
            first = torch.cat([first, first.new_full(rest, tokenizer.pad_token_id)], 1)
            mask = None if mask is None else torch.cat([mask, mask.new_zeros(rest)], 1)
        known = first.masked_fill(first >= self.model.config.text_config.vocab_size, 0)  # as `Encoder.tokenised` does
        return family.pooled(self.model.get_text_features(input_ids=known, attention_mask=mask, return_dict=True))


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
            _Tower(encoder, side).eval(),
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
        for rows in (1, 3):
            inputs = synthetic_inputs(encoder, side, rows)
            yield inputs, inputs
        return
    tokenizer = Tokenizer.from_file(str(folder / tokens.FILE_NAME))
    for texts in _TRIED_TEXTS:
        rows = tokenizer.encode_batch(texts)
        served = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
        yield encoder.text_inputs(texts), {name: torch.tensor(values) for name, values in served.items()}
