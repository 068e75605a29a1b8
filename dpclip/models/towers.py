"""The towers' forward pass, with every weight read through a `Tape`.

Layer hooks on the transformers forward pass would miss the position embeddings, the class token and
SigLIP's pooling head. The tests hold this file to the same embeddings and gradients as transformers.

Hidden states are 2-D, (inputs × tokens, width), so that a LoRA can add to its base layer in place.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn import functional

from dpclip.gradients.tape import Tape
from dpclip.models.dual import DualEncoder, Inputs


def embed_texts(encoder: DualEncoder, inputs: Inputs, tape: Tape) -> torch.Tensor:
    tower, inputs = encoder.model.text_model, encoder.to_device(inputs)
    ids = inputs["input_ids"]
    count, length = ids.shape
    hidden = tape.embedding(ids, tower.embeddings.token_embedding.weight)
    hidden = hidden + tape.repeat(tower.embeddings.position_embedding.weight, count)
    positions, mask = torch.arange(length, device=ids.device), _key_mask(inputs.get("attention_mask"))
    if encoder.is_clip:
        # Older checkpoints give a wrong end token of 2; theirs is the highest id.
        pooled = (ids if tower.eos_token_id == 2 else (ids == tower.eos_token_id).int()).argmax(-1)
        causal = (positions <= positions[:, None])[None, None]
        mask = causal if mask is None else causal & mask
    else:
        pooled = positions[-1].expand(count)
    hidden = _layers(tower.encoder.layers, hidden, tape, mask, pooled)
    projection = encoder.model.text_projection if encoder.is_clip else tower.head
    return _linear(projection, tape.layer_norm(hidden, tower.final_layer_norm), tape)


def embed_images(encoder: DualEncoder, inputs: Inputs, tape: Tape) -> torch.Tensor:
    tower, inputs = encoder.model.vision_model, encoder.to_device(inputs)
    hidden = _patch_tokens(encoder, inputs, tape)
    count = len(hidden)
    if encoder.is_clip:
        class_token = torch.zeros(count, dtype=torch.long, device=hidden.device)
        hidden = _layers(tower.encoder.layers, tape.layer_norm(hidden, tower.pre_layrnorm), tape, None, class_token)
        return _linear(encoder.model.visual_projection, tape.layer_norm(hidden, tower.post_layernorm), tape)
    mask = _key_mask(inputs.get("pixel_attention_mask"))
    hidden = tape.layer_norm(_layers(tower.encoder.layers, hidden, tape, mask, None), tower.post_layernorm)
    return _attention_pool(tower.head, hidden.unflatten(0, (count, -1)), tape, mask)


def _patch_tokens(encoder: DualEncoder, inputs: Inputs, tape: Tape) -> torch.Tensor:
    embeddings, pixels = encoder.model.vision_model.embeddings, inputs["pixel_values"]
    positions = tape.repeat(embeddings.position_embedding.weight, len(pixels))
    if encoder.is_naflex:
        # Resizing is linear, so resizing the identity gives each image's own matrix.
        side = embeddings.position_embedding_size
        identity = torch.eye(side * side, device=pixels.device).view(side, side, -1)
        resize = embeddings.resize_positional_embeddings(identity, inputs["spatial_shapes"], pixels.shape[1])
        positions = resize @ positions
    else:
        size = embeddings.patch_size  # the convolution's stride is its size, so it is linear in the patches
        pixels = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        pixels = pixels.flatten(3).flatten(1, 2)
    tokens = _linear(embeddings.patch_embedding, pixels, tape)
    if encoder.is_clip:
        tokens = torch.cat([tape.repeat(embeddings.class_embedding, len(pixels))[:, None], tokens], dim=1)
    return tokens + positions


def _layers(
    layers: Any, hidden: torch.Tensor, tape: Tape, mask: torch.Tensor | None, pooled: torch.Tensor | None
) -> torch.Tensor:
    """Where `pooled` names one token an input, the last layer computes and returns only that one."""
    count, length, _ = hidden.shape
    hidden = hidden.flatten(0, 1)
    for layer in layers:
        attention = layer.self_attn
        normed = queries = tape.layer_norm(hidden, layer.layer_norm1)
        if pooled is not None and layer is layers[-1]:
            each = torch.arange(count, device=hidden.device)
            hidden, queries = hidden[each * length + pooled], normed[each * length + pooled]
            if mask is not None:
                mask = mask.expand(count, 1, length, length)[each, :, pooled, None]
        attended = _attend(
            _linear(attention.q_proj, queries, tape).unflatten(0, (count, -1)),
            _linear(attention.k_proj, normed, tape).unflatten(0, (count, -1)),
            _linear(attention.v_proj, normed, tape).unflatten(0, (count, -1)),
            attention.num_heads,
            mask,
        )
        hidden = hidden + _linear(attention.out_proj, attended, tape)
        hidden = hidden + _mlp(layer.mlp, tape.layer_norm(hidden, layer.layer_norm2), tape)
    return hidden


def _attention_pool(head: Any, hidden: torch.Tensor, tape: Tape, mask: torch.Tensor | None) -> torch.Tensor:
    attention = head.attention
    probe = tape.repeat(head.probe, len(hidden))[:, 0]
    # Queries, keys and values share one weight, so the probe goes through it with the tokens.
    projected = tape.linear(torch.cat([probe, hidden], dim=1), attention.in_proj_weight, attention.in_proj_bias)
    queries, keys, values = projected.chunk(3, dim=-1)
    attended = _attend(queries[:, :1], keys[:, 1:], values[:, 1:], attention.num_heads, mask)
    pooled = _linear(attention.out_proj, attended, tape)
    return pooled + _mlp(head.mlp, tape.layer_norm(pooled, head.layernorm), tape)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, heads: int, mask: torch.Tensor | None
) -> torch.Tensor:
    queries, keys, values = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


def _mlp(mlp: Any, hidden: torch.Tensor, tape: Tape) -> torch.Tensor:
    return _linear(mlp.fc2, mlp.activation_fn(_linear(mlp.fc1, hidden, tape)), tape)


def _linear(layer: Any, inputs: torch.Tensor, tape: Tape) -> torch.Tensor:
    if not isinstance(layer, LoraLayer):
        return tape.linear(inputs, layer.weight, layer.bias)
    [adapter] = layer.active_adapters
    low_rank = tape.linear(inputs, layer.lora_A[adapter].weight) * layer.scaling[adapter]
    return tape.linear(low_rank, layer.lora_B[adapter].weight, plus=_linear(layer.base_layer, inputs, tape))


def _key_mask(attention_mask: torch.Tensor | None) -> torch.Tensor | None:
    return None if attention_mask is None else attention_mask.bool()[:, None, None]
