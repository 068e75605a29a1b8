"""A tower's own forward pass, block by block: what each depends on, stopping at one, and going on from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpclip.models.encoder import Encoder, Inputs


class _Reached(Exception):
    """Stops a forward pass at a block, and carries that block's input."""


def dependencies(encoder: Encoder, side: str, inputs: Inputs) -> list[set[torch.Tensor]]:
    """Return the trainable tensors that each block's input depends on, and then those that the embedding does."""
    seen: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for block in encoder.blocks(side).values():
            hooks.enter_context(block.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
        seen.append(encoder.embed(side, inputs))
    return list(map(_leaves, seen))


def _leaves(tensor: torch.Tensor) -> set[torch.Tensor]:
    nodes: set[Any] = {None}
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


def lower_states(encoder: Encoder, side: str, depth: int, inputs: Inputs) -> list[torch.Tensor]:
    """Return each input's own tokens, with no padding, after the first `depth` blocks."""

    def stop(block: nn.Module, args: tuple[Any, ...]) -> None:
        raise _Reached(args[0])

    try:
        with list(encoder.blocks(side).values())[depth].register_forward_pre_hook(stop, prepend=True):
            encoder.embed(side, inputs)
    except _Reached as reached:
        hidden = reached.args[0]
    if side == "image" and not encoder.family.masks_patches:
        return list(hidden)
    lengths = encoder.lengths(inputs) if side == "text" else inputs["pixel_attention_mask"].sum(1).tolist()
    return [tokens[: max(1, length)] for tokens, length in zip(hidden, lengths, strict=True)]


def embed_from(
    encoder: Encoder, side: str, depth: int, states: Sequence[torch.Tensor], texts: Inputs | None = None
) -> torch.Tensor:
    """Run the blocks from `depth` on, from these `lower_states`. Captions need their tokens; images need no pixels."""
    inputs = texts or {"pixel_values": states[0].new_zeros(len(states), 1, 1)}
    length = texts["input_ids"].shape[1] if texts else len(states[0])
    if not texts and encoder.family.masks_patches:
        length = encoder.image_processor.max_num_patches + 1
        counts = torch.tensor(list(map(len, states)))
        inputs |= {"pixel_attention_mask": (torch.arange(length - 1) < counts[:, None]).int(), "spatial_shapes": counts}
    # A state that is no matrix of tokens, as a convolution's, raises here.
    hidden = torch.stack([torch.cat([own, own.new_zeros(length - len(own), own.shape[-1])]) for own in states])
    tower = encoder.tower(side)
    name, block = list(encoder.blocks(side).items())[depth]
    holder, _, stack = name.rpartition(".")[0].rpartition(".")
    with ExitStack() as undo:
        upper_blocks = getattr(tower.get_submodule(holder), stack)[depth:]
        undo.enter_context(_swapped(tower.get_submodule(holder), stack, upper_blocks))
        undo.enter_context(block.register_forward_pre_hook(lambda _, args: (hidden, *args[1:]), prepend=True))
        if not texts:
            undo.enter_context(_swapped(tower.embeddings, "forward", lambda *_, **__: torch.zeros_like(hidden)))
        return encoder.embed(side, inputs)


@torch.no_grad()
def _equals_whole_pass(encoder: Encoder, side: str, inputs: Inputs, shortcut: Callable[[], torch.Tensor]) -> bool:
    whole = encoder.embed(side, inputs)
    with suppress(RuntimeError, TypeError, ValueError, AttributeError, IndexError):
        return bool((shortcut() - whole).norm() <= 1e-4 * whole.norm())
    return False


def can_resume(encoder: Encoder, side: str, depth: int, inputs: Inputs) -> bool:
    """Return whether `lower_states` and then `embed_from` give the embeddings of the whole pass."""
    texts = inputs if side == "text" else None
    lower = partial(lower_states, encoder, side, depth, inputs)
    return _equals_whole_pass(encoder, side, inputs, lambda: embed_from(encoder, side, depth, lower(), texts))


@contextmanager
def pooled_token_only(encoder: Encoder, side: str, texts: Inputs | None) -> Iterator[None]:
    """Make the last block's token-wise layers compute only the token that is pooled."""
    places: Any = 0
    if texts and encoder.family.text != "masked":
        ids, places = texts["input_ids"], torch.tensor(encoder.lengths(texts)) - 1
        if encoder.family.text == "causal":  # the first end token, which a caption may spell
            places = (ids == ids.gather(1, places[:, None])).int().argmax(1)

    def at_one_token(forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        return forward(hidden[range(len(hidden)), places][:, None]).repeat(1, hidden.shape[1], 1)

    with ExitStack() as undo:
        for name, layer in [*encoder.blocks(side).values()][-1].named_modules():
            if name.endswith(("q_proj", "out_proj", "mlp")):
                undo.enter_context(_swapped(layer, "forward", partial(at_one_token, layer.forward)))
        yield


def can_skip_tokens(encoder: Encoder, side: str, inputs: Inputs) -> bool:
    """Return whether `pooled_token_only` leaves the embeddings as they are."""
    skipping = pooled_token_only(encoder, side, inputs if side == "text" else None)
    return _equals_whole_pass(encoder, side, inputs, skipping(partial(encoder.embed, side, inputs)))


@contextmanager
def recomputing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Recompute these blocks in the backward pass. transformers' own way needs training mode, and so dropout."""

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    with ExitStack() as undo:
        for block in blocks if torch.is_grad_enabled() else ():
            undo.enter_context(_swapped(block, "forward", partial(recomputed, block.forward)))
        yield


@contextmanager
def _swapped(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(module, name)
    is_inherited = hasattr(type(module), name) and name not in vars(module)
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name) if is_inherited else setattr(module, name, earlier)
