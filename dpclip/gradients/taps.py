"""Forward hooks that make a stock model record each term's gradient on a `Tape`.

Linear layers, convolutions, layer norms and embeddings have a rule, which forms it from the layer's input and its
output's gradient. Any other tensor, such as a class token, a table of positions or SigLIP's pooling head, takes the
slow path: the nearest module round it that works row by row is run again for each term alone, in float32.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from dpclip.gradients.forms import Dense
from dpclip.gradients.tape import Tape

Rule = Callable[[Tape, Any, torch.Tensor, torch.Tensor], None]


def _linear(tape: Tape, layer: nn.Linear, grad: torch.Tensor, inputs: torch.Tensor) -> None:
    if layer.weight.requires_grad:
        tape.add(layer.weight, tape.outer_products(inputs.to(grad.dtype), grad))
    tape.add_summed(layer.bias, grad)


def _layer_norm(tape: Tape, layer: nn.LayerNorm, grad: torch.Tensor, inputs: torch.Tensor) -> None:
    standardised = functional.layer_norm(inputs.float(), layer.normalized_shape, eps=layer.eps)
    tape.add_summed(layer.weight, standardised.mul_(grad))
    tape.add_summed(layer.bias, grad)


def _embedding(tape: Tape, layer: nn.Embedding, grad: torch.Tensor, ids: torch.Tensor) -> None:
    if layer.padding_idx is not None:
        grad = grad.masked_fill((ids == layer.padding_idx)[..., None], 0)
    tape.add_looked_up(layer.weight, ids, grad)


def _convolution(tape: Tape, layer: Any, grad: torch.Tensor, inputs: torch.Tensor) -> None:
    """A convolution is a linear layer whose tokens are the patches under the kernel."""

    def channels_first(patches: torch.Tensor) -> torch.Tensor:
        return patches.unflatten(-1, (-1, inputs.shape[1])).mT.flatten(-2)

    rows, columns = (0, 0) if isinstance(layer.padding, str) else layer.padding
    grad, windows = grad.movedim(1, -1), inputs.to(grad.dtype).movedim(1, -1)
    if layer.weight.requires_grad:
        windows = functional.pad(windows, (0, 0, columns, columns, rows, rows)) if rows or columns else windows
        for axis in (0, 1):
            windows = windows.unfold(1 + axis, layer.kernel_size[axis], layer.stride[axis])
        patches = windows.movedim(3, -1).flatten(3)  # channels last, so that it copies long runs
        tape.add(layer.weight, tape.outer_products(patches, grad, channels_first))
    tape.add_summed(layer.bias, grad)


def _is_plain_convolution(layer: nn.Conv2d) -> bool:
    is_padded_evenly = layer.padding != "same" or layer.kernel_size == (1, 1)
    return is_padded_evenly and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")


# By exact type, since a subclass may compute anything. The second entry says which such layers the rule covers.
RULES: dict[type, tuple[Rule, Callable[[Any], bool]]] = {
    nn.Linear: (_linear, lambda layer: True),
    nn.LayerNorm: (_layer_norm, lambda layer: len(layer.normalized_shape) == 1),
    nn.Embedding: (_embedding, lambda layer: layer.max_norm is None and not layer.scale_grad_by_freq),
    nn.Conv2d: (_convolution, _is_plain_convolution),
}


class Taps:
    """Finds the module at which each trainable tensor of `model` has its gradient recorded.

    Terms can be told apart only where a module takes and gives one entry a row. `trial` runs the model on `rows`
    inputs, to find those. A tensor with no such module round it gets no tap, and `reference.wrongly_tapped` names it.
    """

    def __init__(self, model: nn.Module, trial: Callable[[], object], rows: int) -> None:
        self.by_rule: dict[nn.Module, Rule] = {}
        self.replayed: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)
        self._is_replaying = False
        by_row = _working_by_row(model, trial, rows) if any(p.requires_grad for p in model.parameters()) else set()
        for name, module in model.named_modules():
            if not (own := [tensor for tensor in module.parameters(recurse=False) if tensor.requires_grad]):
                continue
            rule, covers = RULES.get(type(module), (None, None))
            if rule and covers and covers(module) and module in by_row and "forward" not in vars(module):
                self.by_rule[module] = rule
                continue
            path = name.split(".")
            around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), 0, -1))
            if (nearest := next(filter(by_row.__contains__, around), None)) is not None:
                self.replayed[nearest] += own

    @contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        """Hook the modules. Keep this open in the backward pass too, where gradient checkpointing runs them again."""
        with _hooked({*self.by_rule, *self.replayed}, partial(self._tap, tape)):
            yield

    def _tap(self, tape: Tape, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self._is_replaying:
            return output
        inputs, main = dict(enumerate(args)) | kwargs, _first_of(output)
        if module in self.by_rule:
            if "forward" in vars(module):  # it ran as a `linear.JoinedLinear`, which has its own tap
                return output
            return tape.tap(output, partial(self.by_rule[module], tape, module), _first_of(inputs))
        by_row = {key: x for key, x in inputs.items() if torch.is_tensor(x) and x.shape[:1] == main.shape[:1]}
        if isinstance(module, nn.MultiheadAttention) and getattr(inputs.get("attn_mask"), "ndim", 0) == 3:
            by_row["attn_mask"] = inputs["attn_mask"]  # an entry for each head of each row
        shared = {key: None if key in by_row else x for key, x in inputs.items()}
        tapped = tape.tap(main, partial(self._replay, tape, module, shared, list(by_row)), *by_row.values())
        if isinstance(output, dict):  # such as a transformers ModelOutput
            output[next(iter(output))] = tapped
            return output
        return (tapped, *output[1:]) if isinstance(output, tuple) else tapped

    def _replay(self, tape: Tape, module: nn.Module, shared: dict[Any, Any], keys: list[Any], *by_row: Any) -> None:
        """The slow path. `by_row` has the output's gradient, and then the inputs that `keys` name."""
        alone = _Unhooked(module)
        own = set(self.replayed[module])
        tensors = {name: tensor for name, tensor in alone.named_parameters() if tensor in own}

        def of_one_term(grad: torch.Tensor, *own_inputs: torch.Tensor) -> dict[str, torch.Tensor]:
            inputs = shared | dict(zip(keys, own_inputs, strict=True))
            args = tuple(inputs.pop(key) for key in list(inputs) if isinstance(key, int))

            def forward(weights: dict[str, torch.Tensor]) -> torch.Tensor:
                return _first_of(torch.func.functional_call(alone, weights, args, inputs))

            return torch.func.vjp(forward, {name: tensor.detach() for name, tensor in tensors.items()})[1](grad)[0]

        # A term's padding repeats one of its own inputs, and has no gradient.
        by_term = [tape.by_term(x, with_zeros=not place) for place, x in enumerate(by_row)]
        self._is_replaying = True
        try:
            with allowing_any_kernel():
                gradients = _for_each_term(of_one_term, [x.float() if x.is_floating_point() else x for x in by_term])
        finally:
            self._is_replaying = False
        for name, tensor in tensors.items():
            # A copy, since two gradients may be views of one buffer, and the tape adds to them in place.
            tape.add(tensor, Dense(gradients[name].clone(memory_format=torch.contiguous_format)))


class _Unhooked(nn.Module):
    """Runs a module without its own hooks, which lie outside its tap."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)


def _for_each_term(function: Callable[..., dict[str, torch.Tensor]], by_term: list[torch.Tensor]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of operations that it has to run in a loop
            return torch.func.vmap(function)(*by_term)
    except RuntimeError:  # the module reads its input's values, as NaFlex's embeddings do
        results = [function(*own) for own in zip(*by_term, strict=True)]
        return {name: torch.stack([own[name] for own in results]) for name in results[0]}


@contextmanager
def allowing_any_kernel() -> Iterator[None]:
    """Allow kernels that sum in any order. In float32 that is harmless, and interpolation's gradient has no other."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _first_of(values: Any) -> Any:
    """Return a module's main input or output, whether that comes alone, in a tuple or in a mapping."""
    if isinstance(values, Mapping):
        values = tuple(values.values())
    return values[0] if isinstance(values, tuple) and values else values


@contextmanager
def _hooked(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Run `hook` ahead of the user's hooks, which are part of the model that is differentiated."""
    with ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        yield


@torch.no_grad()
def _working_by_row(model: nn.Module, trial: Callable[[], object], rows: int) -> set[nn.Module]:
    calls: dict[nn.Module, list[bool]] = defaultdict(list)

    def is_by_row(value: Any) -> bool:
        return torch.is_tensor(value) and value.shape[:1] == (rows,)

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls[module].append(any(map(is_by_row, (*args, *kwargs.values()))) and is_by_row(_first_of(output)))

    with _hooked(model.modules(), note):
        trial()
    return {module for module, each in calls.items() if all(each)}
