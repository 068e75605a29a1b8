"""The forward pass of ViT, DINOv2 and ResNet, with every weight read through a `Tape`.

The tests hold this file to the same embeddings and gradients as transformers.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dpclip.gradients.tape import Tape
from dpclip.models.image_encoder import ImageEncoder
from dpclip.models.layers import attend, convolution, feed_forward, linear, patches, recomputed


def embed_images(encoder: ImageEncoder, pixels: torch.Tensor, tape: Tape) -> torch.Tensor:
    pixels = pixels.to(encoder.device, non_blocking=True)
    return (_resnet if encoder.is_resnet else _transformer)(encoder, pixels, tape)


def _resnet(encoder: ImageEncoder, pixels: torch.Tensor, tape: Tape) -> torch.Tensor:
    stem = encoder.model.embedder
    hidden = stem.pooler(_convolved(stem.embedder, pixels.contiguous(memory_format=torch.channels_last), tape))
    for block in encoder.blocks:
        run = partial(_residual_block, block, tape)
        hidden = recomputed(run, hidden) if encoder.recomputes_layers else run(hidden)
    return hidden.movedim(1, -1).mean((1, 2))


def _residual_block(block: Any, tape: Tape, hidden: torch.Tensor) -> torch.Tensor:
    shortcut = hidden if isinstance(block.shortcut, nn.Identity) else _convolved(block.shortcut, hidden, tape)
    for layer in block.layer:
        hidden = _convolved(layer, hidden, tape)
    return block.activation(hidden + shortcut)


def _convolved(layer: Any, hidden: torch.Tensor, tape: Tape) -> torch.Tensor:
    """BatchNorm uses its stored statistics whatever the model's mode: a batch's own would mix the terms."""
    norm, hidden = layer.normalization, convolution(layer.convolution, hidden, tape)
    hidden = functional.batch_norm(
        hidden, norm.running_mean, norm.running_var, norm.weight, norm.bias, training=False, eps=norm.eps
    )
    return layer.activation(hidden) if hasattr(layer, "activation") else hidden


def _transformer(encoder: ImageEncoder, pixels: torch.Tensor, tape: Tape) -> torch.Tensor:
    embeddings, count, blocks = encoder.model.embeddings, len(pixels), encoder.blocks
    tokens = linear(embeddings.patch_embeddings.projection, patches(pixels, embeddings.patch_size), tape)
    tokens = torch.cat([tape.repeat(embeddings.cls_token, count)[:, 0], tokens], dim=1)
    hidden = (tokens + _positions(embeddings, tokens, pixels, tape)).flatten(0, 1)
    for block in blocks:
        run = partial(_transformer_layer, block, count, block is blocks[-1], tape)
        hidden = recomputed(run, hidden) if encoder.recomputes_layers else run(hidden)
    return tape.layer_norm(hidden, encoder.model.layernorm)


def _positions(embeddings: Any, tokens: torch.Tensor, pixels: torch.Tensor, tape: Tape) -> torch.Tensor:
    """DINOv2 resizes its table to the image at every call."""
    table, (height, width) = embeddings.position_embeddings, pixels.shape[2:]
    if not table.requires_grad:
        return embeddings.interpolate_pos_encoding(tokens, height, width)
    positions = tape.repeat(table, len(pixels))[:, 0]
    if positions.shape == tokens.shape and height == width:
        return positions
    side, size = round((table.shape[1] - 1) ** 0.5), embeddings.patch_size
    grid = positions[:, 1:].unflatten(1, (side, side)).movedim(-1, 1)
    grid = functional.interpolate(grid, (height // size, width // size), mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).mT], dim=1)


def _transformer_layer(layer: Any, count: int, is_last: bool, tape: Tape, hidden: torch.Tensor) -> torch.Tensor:
    """On (images × tokens, width). The last layer computes and returns the class tokens only."""
    attention, is_vit = _attention_of(layer), hasattr(layer, "layernorm_before")
    first_norm, second_norm = (layer.layernorm_before, layer.layernorm_after) if is_vit else (layer.norm1, layer.norm2)
    normed = queries = tape.layer_norm(hidden, first_norm)
    if is_last:
        hidden, queries = (tokens[:: len(hidden) // count] for tokens in (hidden, normed))
    projections = ((attention.q_proj, queries), (attention.k_proj, normed), (attention.v_proj, normed))
    queries, keys, values = (linear(part, inputs, tape).unflatten(0, (count, -1)) for part, inputs in projections)

    def scaled(branch: torch.Tensor, scale: str) -> torch.Tensor:
        if is_vit:
            return branch
        factors = tape.repeat(getattr(layer, scale).lambda1, count)[:, None]
        return (branch.unflatten(0, (count, -1)) * factors).flatten(0, 1)

    attended = attend(queries, keys, values, attention.num_attention_heads, None)
    hidden = hidden + scaled(linear(attention.o_proj, attended, tape), "layer_scale1")
    return hidden + scaled(_mlp(layer.mlp, tape.layer_norm(hidden, second_norm), tape), "layer_scale2")


def _attention_of(layer: Any) -> Any:
    """The DINOv2 of transformers 5.17 keeps the same parts under other names."""
    if hasattr(layer.attention, "q_proj"):
        return layer.attention
    inner = layer.attention.attention
    projections = {"q_proj": inner.query, "k_proj": inner.key, "v_proj": inner.value}
    return SimpleNamespace(
        **projections, o_proj=layer.attention.output.dense, num_attention_heads=inner.num_attention_heads
    )


def _mlp(mlp: Any, hidden: torch.Tensor, tape: Tape) -> torch.Tensor:
    if hasattr(mlp, "weights_in"):  # transformers 5.17 fuses SwiGLU's gate and values
        gate, values = linear(mlp.weights_in, hidden, tape).chunk(2, dim=-1)
        return linear(mlp.weights_out, functional.silu(gate) * values, tape)
    if not hasattr(mlp, "gate_proj"):
        return feed_forward(mlp, hidden, tape)
    gated = mlp.act_fn(linear(mlp.gate_proj, hidden, tape)) * linear(mlp.up_proj, hidden, tape)
    return linear(mlp.down_proj, gated, tape)
