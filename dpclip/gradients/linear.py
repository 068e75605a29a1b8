"""Linear layers that read the same input, run as one matrix product with their adapters merged, and with one tap.

The product's weight is a copy outside the graph, so the backward pass does only the product for the input's gradient.
An adapter's gradient follows from the same input and output gradient that its own two layers would have seen.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from dpclip.gradients.forms import Dense
from dpclip.gradients.tape import Tape

_LEAST_TOKENS, _LEAST_WEIGHTS = 64, 1 << 16  # below which a convolution's set-up costs more than it saves


class Linear(NamedTuple):
    """A layer that computes inputs @ (weight + scale × up @ down).T + bias. With no LoRA, the rank is 0."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    down: torch.Tensor
    up: torch.Tensor
    scale: float = 1.0


class JoinedLinear:
    """Computes `layers` in `dtype`. It holds copies of their weights, and so is valid only until one changes."""

    @torch.no_grad()
    def __init__(self, layers: Sequence[Linear], dtype: torch.dtype) -> None:
        self._layers, self._widths = layers, [len(layer.weight) for layer in layers]
        self._outputs, self._ranks = _slices(self._widths), _slices([len(layer.down) for layer in layers])
        self._trains = {name: any(_trains(getattr(own, name)) for own in layers) for name in Linear._fields[:4]}
        with torch.autocast(layers[0].weight.device.type, enabled=False):
            merged = [w.addmm(up, down, alpha=scale) if len(down) else w for w, _, down, up, scale in layers]
        self._weight, self._bias = _joined(merged, dtype), None
        if any(layer.bias is not None for layer in layers):
            self._bias = _joined([w.new_zeros(len(w)) if bias is None else bias for w, bias, *_ in layers], dtype)
        if self._trains["up"]:
            self._down = _joined([layer.scale * layer.down for layer in layers], dtype)
        if self._trains["down"]:
            self._up = torch.block_diag(*(layer.scale * layer.up for layer in layers)).to(dtype)

    def __call__(self, inputs: torch.Tensor, tape: Tape) -> Sequence[torch.Tensor]:
        """Return each layer's output."""
        inputs = inputs.to(self._weight.dtype)
        product: Any = _Convolved.apply if _convolving_pays(inputs, self._weight) else functional.linear
        output = product(inputs, self._weight, self._bias)
        if any(self._trains.values()):
            output = tape.tap(output, partial(self._record, tape), inputs)
        # Nothing keeps the whole output, so a hook may safely change a part in place.
        return output.unsafe_split_with_sizes(self._widths, -1) if len(self._widths) > 1 else [output]

    def _record(self, tape: Tape, grad: torch.Tensor, inputs: torch.Tensor) -> None:
        trains, whole = self._trains, slice(None)
        weights = trains["weight"] and tape.outer_products(inputs, grad)
        biases = trains["bias"] and tape.token_sums(grad)
        downs = trains["down"] and tape.narrow_products(inputs, grad @ self._up)
        ups = trains["up"] and tape.narrow_products(inputs @ self._down.T, grad)
        for layer, outputs, ranks in zip(self._layers, self._outputs, self._ranks, strict=True):
            if weights and layer.weight.requires_grad:
                tape.add(layer.weight, weights.block(outputs, whole))
            if biases and layer.bias is not None and layer.bias.requires_grad:
                tape.add(layer.bias, Dense(biases.values[:, outputs]))
            if downs and layer.down.requires_grad:
                tape.add(layer.down, downs.block(ranks, whole))
            if ups and layer.up.requires_grad:
                tape.add(layer.up, ups.block(outputs, ranks))


def _trains(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _joined(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return (torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0].detach()).to(dtype)


@cache
def convolutions_are_faster() -> bool:
    """Tell whether this is an AMD CPU with AVX-512. Torch's matrix products leave that unused; its convolutions not."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def frozen_product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T for many rows of float32 on the CPU, by the quicker kernel."""
    return _convolve(functional.conv2d, inputs, weight, None) if convolutions_are_faster() else inputs @ weight.T


def _convolving_pays(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    is_large = weight.numel() >= _LEAST_WEIGHTS and inputs.numel() >= _LEAST_TOKENS * weight.shape[1]
    return inputs.is_cpu and inputs.dtype == torch.float32 and is_large and convolutions_are_faster()


class _Convolved(torch.autograd.Function):
    """A frozen linear layer as a 1 × 1 convolution. Autograd's own would keep the input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return _convolve(functional.conv2d, inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return _convolve(functional.conv_transpose2d, grads[0], ctx.saved_tensors[0], None), None, None


def _convolve(convolution: Any, tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    image = tokens.contiguous().view(1, -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
    # The dilation changes nothing in one pixel, but makes torch use oneDNN on a single thread too.
    output = convolution(image, weight[..., None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)
