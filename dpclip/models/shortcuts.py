"""Less work in a tower's own forward pass. The model's code and hooks run, but some layers compute in a cheaper way.

- An adapter is merged into its weight, and attention's three projections are one product (`gradients/linear.py`).
- CLIP's activation takes fewer passes over its input.
- The last block computes only the token that is pooled, and a causal tower's MLPs skip padding.

`Tuning` tries these on the user's own model against the plain pass, and uses only those that change nothing.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from peft.tuners import lora
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import QuickGELUActivation

from dpclip.gradients.linear import JoinedLinear, Linear
from dpclip.gradients.tape import Tape
from dpclip.models.encoder import Encoder, Inputs
from dpclip.models.towers import hooks_on

Forward = Callable[..., Any]
Forwards = dict[nn.Module, Forward]
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "query", "key", "value")
_AFTER_THE_KEYS = ("q_proj", "out_proj", "mlp")  # what no other token reads, in the last block
_QUICK_GELU = 1.702


class _Layer(NamedTuple):
    module: nn.Module  # what the model calls
    base: nn.Module  # the same, or the layer that an adapter wraps
    tensors: Linear


class _Block(NamedTuple):
    module: nn.Module
    joined: list[list[_Layer]]
    activations: list[nn.Module]
    at_pooled_token: list[nn.Module]
    at_real_tokens: list[nn.Module]


class Shortcuts:
    """The short cuts of one tower.

    Args:
        encoder: The model, with its adapter in place and what trains chosen.
        side: The tower.
        tapped: The layers whose gradient has a rule. Any other that trains is left as it is.
        skips_tokens: Whether tokens that nothing reads are left out. That suits only some towers.
    """

    def __init__(self, encoder: Encoder, side: str, tapped: Collection[nn.Module], *, skips_tokens: bool) -> None:
        self._encoder, self._tapped, self.skips_tokens = encoder, tapped, skips_tokens
        blocks = list(encoder.blocks(side).values())
        packs = skips_tokens and side == "text" and encoder.family.text == "causal"
        self._blocks = [self._block(block, skips_tokens and block is blocks[-1], packs) for block in blocks]
        self.kept: dict[tuple[nn.Module, torch.dtype], JoinedLinear] | None = None  # while no weight changes

    def _block(self, block: nn.Module, pools: bool, packs: bool) -> _Block:
        named = {name: part for name, part in block.named_modules() if "forward" not in vars(part)}
        pooled = [part for name, part in named.items() if pools and name.endswith(_AFTER_THE_KEYS)]
        packed = [named["mlp"]] if packs and not pools and "mlp" in named and _is_stock(named["mlp"]) else []
        joined: dict[object, list[_Layer]] = {}
        wrapped: set[nn.Module] = set()
        for name, part in named.items():
            if part not in wrapped and (layer := self._layer(part)):
                wrapped.update(part.modules())
                owner, _, own_name = name.rpartition(".")
                shares_input = own_name in _PROJECTIONS and part not in pooled
                joined.setdefault((owner, layer.tensors.weight.shape[1]) if shares_input else part, []).append(layer)
        activations: list[nn.Module] = [part for part in named.values() if type(part) is QuickGELUActivation]
        return _Block(block, list(joined.values()), activations, pooled, packed)

    def _layer(self, module: Any) -> _Layer | None:
        """A stock linear layer, or a plain LoRA on one."""
        parts, scale = [module], 1.0
        if type(module) is lora.Linear and list(module.lora_A) == module.active_adapters == ["default"]:
            bypassed = [layer["default"] for layer in (module.lora_dropout, module.lora_A, module.lora_B)]
            if module.lora_variant or module.merged or module.disable_adapters or hooks_on(bypassed):
                return None
            parts = [module.base_layer, module.lora_A["default"], module.lora_B["default"]]
            scale = module.scaling["default"]
        for part in parts:
            is_stock = type(part) is nn.Linear and "forward" not in vars(part)
            if not is_stock or (part not in self._tapped and any(p.requires_grad for p in part.parameters())):
                return None
        base, *adapter = parts
        if any(part.bias is not None for part in adapter):
            return None
        weight = base.weight
        factors = [part.weight for part in adapter] or [weight.detach()[:0], weight.detach()[:, :0]]
        return _Layer(module, base, Linear(weight, base.bias, factors[0], factors[1], scale))

    def forwards(self, tape: Tape, texts: Inputs | None, *, fixed_shapes: bool) -> Forwards:
        """Return, for each block, a forward pass with the short cuts. They serve one pass, of `texts` or of images."""
        pooled = self._pooled_places(texts) if self.skips_tokens else None
        real = None
        if texts and not fixed_shapes and any(block.at_real_tokens for block in self._blocks):
            real = texts["attention_mask"].flatten().nonzero()[:, 0].to(self._encoder.device, non_blocking=True)
        result: Forwards = {}
        for block in self._blocks:
            own: Forwards = dict.fromkeys(block.activations, cast(Forward, _QuickGelu.apply))
            for layers in block.joined:
                waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
                for place, layer in enumerate(layers):
                    own[layer.module] = layer.base  # so that the hooks of a layer under an adapter still run
                    own[layer.base] = partial(self._output, layers, place, waiting, tape)
            for part in block.at_pooled_token:
                own[part] = partial(_at_one_token, own.get(part, part.forward), pooled)
            for part in block.at_real_tokens:
                # A hook may rightly treat each row as a whole, and here all captions are one row.
                if real is not None and not hooks_on(list(part.modules())[1:]):
                    own[part] = partial(_at_tokens, part.forward, real)
            result[block.module] = partial(_run_with, own, block.module.forward)
        return result

    def _pooled_places(self, texts: Inputs | None) -> torch.Tensor | None:
        if not texts or self._encoder.family.text == "masked":
            return None
        ids, places = texts["input_ids"], torch.tensor(self._encoder.lengths(texts)) - 1
        if self._encoder.family.text == "causal":  # the first end token, which a caption may spell
            places = (ids == ids.gather(1, places[:, None])).int().argmax(1)
        return (places + torch.arange(len(ids)) * ids.shape[1]).to(self._encoder.device, non_blocking=True)

    def _output(
        self, layers: list[_Layer], place: int, waiting: dict[int, Any], tape: Tape, inputs: torch.Tensor
    ) -> torch.Tensor:
        """The first of `layers` to be called computes them all. The others take their part, if their input is its."""
        if place not in waiting or waiting[place][0] is not inputs:
            kind = inputs.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
            kept, key = {} if self.kept is None else self.kept, (layers[0].base, dtype)
            if key not in kept:
                kept[key] = JoinedLinear([layer.tensors for layer in layers], dtype)
            waiting.update((i, (inputs, output)) for i, output in enumerate(kept[key](inputs, tape)))
        return waiting.pop(place)[1]


def _is_stock(mlp: nn.Module) -> bool:
    """Whether it is transformers' own and frozen, and so reads each token alone and has no tap, which needs rows."""
    libraries = ("torch.nn.modules.linear", "torch.nn.modules.activation", "transformers.")
    is_own = all(type(part).__module__.startswith(libraries) and "forward" not in vars(part) for part in mlp.modules())
    return is_own and not any(tensor.requires_grad for tensor in mlp.parameters())


def _at_one_token(forward: Forward, places: torch.Tensor | None, hidden: torch.Tensor) -> torch.Tensor:
    """`places` has each row's token among all of the pass. With None, it is the first of each row."""
    tokens = hidden[:, 0].contiguous() if places is None else hidden.flatten(0, 1).index_select(0, places)
    return forward(tokens[:, None]).repeat(1, hidden.shape[1], 1)


def _at_tokens(forward: Forward, places: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    output = forward(hidden.flatten(0, 1).index_select(0, places)[None])[0]
    whole = output.new_zeros(hidden.shape[:2].numel(), output.shape[1]).index_copy_(0, places, output)
    return whole.unflatten(0, hidden.shape[:2])


class _QuickGelu(torch.autograd.Function):
    """x σ(1.702 x) is SiLU at another scale, whose derivative is one kernel."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(scaled := _QUICK_GELU * inputs)
        return functional.silu(scaled).div_(_QUICK_GELU)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return torch.ops.aten.silu_backward(grads[0], ctx.saved_tensors[0])


def recomputed(forward: Forward) -> Forward:
    """Return a block's pass that is run again in the backward pass. transformers' own way needs training mode."""
    return lambda *args, **kwargs: checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False
    )


def _run_with(forwards: Forwards, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    with replacing(forwards):
        return forward(*args, **kwargs)


@contextmanager
def replacing(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Give these modules other forward passes. Their hooks still run."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            vars(module).pop("forward") if own is None else vars(module).update(forward=own)
