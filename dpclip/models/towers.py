"""A tower's own forward pass, block by block: what each depends on, stopping at one, and going on from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from dpclip.models.encoder import Encoder, Inputs

FAULTS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError)  # of a model that a short cut does not suit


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
def gives(expected: torch.Tensor, shortcut: Callable[[], torch.Tensor]) -> bool:
    """Return whether `shortcut` runs, and gives the `expected` embeddings."""
    with suppress(*FAULTS):
        return bool((shortcut() - expected).norm() <= 1e-4 * expected.norm())
    return False


@torch.no_grad()
def can_resume(encoder: Encoder, side: str, depth: int, inputs: Inputs) -> bool:
    """Return whether `lower_states` and then `embed_from` give the embeddings of the whole pass."""
    texts = inputs if side == "text" else None
    lower = partial(lower_states, encoder, side, depth, inputs)
    return gives(encoder.embed(side, inputs), lambda: embed_from(encoder, side, depth, lower(), texts))


def hooks_on(modules: Iterable[nn.Module]) -> list[int]:
    """Return the ids of the forward hooks that these modules run. torch has no public way to ask."""
    everyones = nn.modules.module
    tables = [everyones._global_forward_pre_hooks, everyones._global_forward_hooks]
    tables += [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    return [number for table in tables for number in table]


@contextmanager
def _swapped(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(module, name)
    is_inherited = hasattr(type(module), name) and name not in vars(module)
    setattr(module, name, value)
    try:
        yield
    finally:
        delattr(module, name) if is_inherited else setattr(module, name, earlier)
