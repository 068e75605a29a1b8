"""What trains in a model, how it is blended with the base, and how it folds back into a plain model."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn

from dpclip.config import BudgetConfig, DPConfig
from dpclip.gradients.reference import wrongly_tapped
from dpclip.gradients.tape import Tape
from dpclip.gradients.taps import Taps
from dpclip.models import adapters, calibration, health, towers
from dpclip.models.encoder import ADAPTER_TENSOR, Encoder, Inputs, fingerprint
from dpclip.models.shortcuts import Shortcuts, recomputed, replacing
from dpclip.models.synthetic import synthetic_inputs
from dpclip.privacy.randomness import RandomStream
from dpclip.utils.devices import exact_float32
from dpclip.utils.errors import UserError, explaining

_PROJECTED_WIDTH = 64
_TRIAL_ROWS = 3
# How far a weight may outgrow both 1 and its tensor's start. Sound runs move one by less than 1. Constant SGD also
# serves to measure the noise itself, at any size, so it is held only to the range of float16. So is the closed form,
# which has no rate to get wrong, and rightly magnifies embeddings that differ little.
_MOST_GROWTH, _MOST_IN_FLOAT16 = 100.0, 65_504.0


class Tuning:
    """Chooses a model's trainable tensors, and adds any adapter, head or projector.

    `--tune head` trains `head_maps`: embedding + map @ embedding, so that zero is the base model. `lora+head`
    trains them too, and of its adapter B alone: a fixed random A collects no noise.

    On images alone, the loss sees the embeddings through a `projector`, which is not exported (as in SimCLR). Without
    one, the loss strips from the embedding whatever the views change, and a probe gets worse.

    Args:
        encoder: The model, already on its device. It is changed in place.
        config: What to train. With None, nothing trains.
        peft_config: The user's own LoRA, in place of the default one.
    """

    def __init__(self, encoder: Encoder, config: DPConfig | None = None, peft_config: LoraConfig | None = None) -> None:
        self.encoder, self._peft_model = encoder, encoder.peft_model
        self.accepted = config.accept if config else ()
        self.base_fingerprint = encoder.fingerprints()
        self.is_merged = False  # and so no longer what `base_fingerprint` says
        self.head_maps = nn.ParameterDict()
        self.projector: nn.Parameter | None = None
        # How many of a tower's blocks lie below all that trains in it, and may be cached. None for the whole tower.
        self.frozen_depth: dict[str, int | None] = {"image": None, "text": None}
        self.recomputed_blocks: list[nn.Module] = []
        self.shortcuts: dict[str, Shortcuts] = {}  # by side, once they have been tried
        self._held_back: list[torch.Tensor] = []  # the tensors of an adapter that the settings keep from training

        if self._peft_model is None:
            encoder.model.requires_grad_(config is not None and config.tune == "full")
        if config and config.trains_head:
            self._add_head_maps(config)
        if config and config.tune in ("lora", "lora+head") and self._peft_model is None:
            self._add_lora(config, peft_config)
        self._first_digests = self._digests()  # before any forward pass
        if config and config.tune != "head":
            with exact_float32(encoder.device), torch.enable_grad():
                self._choose_tower_tensors(config)
            if not encoder.has_text:
                self._add_projector()

        is_users = peft_config is not None or encoder.peft_model is not None
        self.users_adapter = adapters.to_json(self._peft_model.peft_config["default"]) if is_users else None
        named = dict(encoder.model.named_parameters()) | dict(self.head_maps.named_parameters("head_map"))
        if self.projector is not None:
            named["projector.weight"] = self.projector
        self.trained = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
        # What checkpoints and processes must agree on. A frozen part of an adapter is random too.
        self.state = self.trained | {name: tensor for name, tensor in named.items() if ADAPTER_TENSOR.search(name)}
        self.taps = Taps(encoder.model, lambda: self._embed_trial(slice(None)), _TRIAL_ROWS)

        self.base_embeddings = health.embeddings_of(encoder) if config else {}
        self.calibration_start: calibration.Start | None = None
        if config and self._is_refitted(config):
            embed = partial(self._embed, tape=Tape())
            self.calibration_start = calibration.Start(encoder, embed, towers_train=bool(self.tower_parameters))
        growth = _MOST_IN_FLOAT16 if config and (config.is_plain_sgd or config.method == "moments") else _MOST_GROWTH
        self._limits = {name: growth * max(1.0, _largest(tensor)) for name, tensor in self.trained.items()}

    @property
    def tower_parameters(self) -> dict[str, nn.Parameter]:
        """All that trains, except the head's maps."""
        return {name: tensor for name, tensor in self.trained.items() if not name.startswith("head_map.")}

    def _add_head_maps(self, config: BudgetConfig) -> None:
        encoder = self.encoder
        for side in encoder.family.projections:
            if side != config.freeze:
                self.head_maps[side] = torch.zeros(encoder.width, encoder.width, device=encoder.device)
        if not self.head_maps:
            raise UserError(
                f"{encoder.family.title}'s image tower has no final projection, so --tune {config.tune} --freeze text "
                "leaves nothing to train there. Drop --freeze, or use --tune lora."
            )

    def _add_lora(self, config: BudgetConfig, peft_config: LoraConfig | None) -> None:
        encoder = self.encoder
        sides = [side for side in encoder.sides if side in config.trained_towers]
        heads = [encoder.family.projections[side] for side in self.head_maps]
        with torch.random.fork_rng(devices=[]):  # the start is public, and repeats with --insecure-seed
            torch.default_generator.manual_seed(int(RandomStream("lora", config.insecure_seed).integers(1, 2**32)[0]))
            self._wrap(peft_config or adapters.default(encoder, sides, config.last_layers, config.lora_rank, heads))
        if heads:
            for name, tensor in encoder.model.named_parameters():
                tensor.requires_grad_(".lora_B." in name)

    def _wrap(self, config: LoraConfig) -> None:
        with explaining((ValueError, TypeError), "peft cannot add the adapter", "Check its target_modules."):
            self._peft_model = get_peft_model(self.encoder.model, config).eval()

    def _add_projector(self) -> None:
        start = torch.empty(min(_PROJECTED_WIDTH, self.encoder.width), self.encoder.width)
        nn.init.orthogonal_(start, generator=torch.Generator().manual_seed(0))
        self.projector = nn.Parameter(start.to(self.encoder.device))
        self.frozen_depth = {"image": 0, "text": 0}  # no view comes twice, so nothing is cached

    def _choose_tower_tensors(self, config: BudgetConfig) -> None:
        """Freeze BatchNorm, what the settings leave out, and what no embedding reads, which would get pure noise."""
        encoder, model = self.encoder, self.encoder.model
        for layer in model.modules():
            if hasattr(layer, "running_mean"):
                layer.requires_grad_(False)
        scalars = {encoder.scale: config.fixed_temperature is None}
        if hasattr(model, "logit_bias"):
            scalars[model.logit_bias] = config.loss == "sigmoid"  # a softmax ignores it
        read = set(scalars)
        trains = {tensor for tensor, is_trained in scalars.items() if is_trained}
        for side in encoder.sides:
            *below_blocks, whole = towers.dependencies(encoder, side, self._trial[side])
            read |= whole
            if side not in config.trained_towers:
                continue
            if config.gradient_checkpointing:
                self.recomputed_blocks += encoder.blocks(side).values()
            left_out = below_blocks[-config.last_layers :][0] if config.last_layers and below_blocks else set()
            if chosen := whole - left_out:
                trains |= chosen
                depth = max(0, sum(not (chosen & below) for below in below_blocks) - 1)
                resumes = depth and encoder.has_text and towers.can_resume(encoder, side, depth, self._trial[side])
                self.frozen_depth[side] = depth if resumes else 0
        if self._peft_model is not None:
            adapters.require_trainable(self._peft_model, read, trains)
        self._held_back = [p.requires_grad_(False) for p in model.parameters() if p.requires_grad and p not in trains]

    def _is_refitted(self, config: BudgetConfig) -> bool:
        """A trained scale stays, the sigmoid loss fits the probabilities itself, and plain SGD promises no change."""
        if config.method == "moments":  # it narrows the cosines so much that a softmax needs a new scale too
            return hasattr(self.encoder.model, "logit_scale")
        if not hasattr(self.encoder.model, "logit_bias"):
            return False
        return not (self.encoder.scale.requires_grad or config.loss == "sigmoid" or config.is_plain_sgd)

    @cached_property
    def _trial(self) -> dict[str, Inputs]:
        return {side: synthetic_inputs(self.encoder, side, _TRIAL_ROWS) for side in self.encoder.sides}

    def _embed_trial(self, rows: slice, tape: Tape | None = None) -> list[torch.Tensor]:
        sides = [side for side in self.encoder.sides if self.frozen_depth[side] is not None]
        return [self._embed(side, self._trial_rows(side, rows), tape) for side in sides]

    def _trial_rows(self, side: str, rows: slice) -> Inputs:
        return {name: x[rows] for name, x in self._trial[side].items()}

    def _embed(self, side: str, inputs: Inputs, tape: Tape | None) -> torch.Tensor:
        with self.cheaper_pass(side, tape, inputs if side == "text" else None, fixed_shapes=False):
            return self.encoder.embed(side, inputs)

    def _digests(self) -> dict[str, str]:
        return {name: fingerprint([], [(name, tensor)]) for name, tensor in self.encoder.model.state_dict().items()}

    def require_clippable(self) -> None:
        """Refuse a model, with its present hooks, on which the taps' gradients differ from plain autograd's."""
        named = {name: p for name, p in self.encoder.model.named_parameters() if p.requires_grad and "." in name}
        with exact_float32(self.encoder.device), self.nonzero_weights():
            self.find_shortcuts(self.encoder.sides)
            check, faulty = partial(wrongly_tapped, self.taps, self._embed_trial, named), list(named)
            with suppress(*towers.FAULTS):
                faulty = faulty and check()
            if faulty:  # a hook may not suit the short cuts
                self.shortcuts = {}
                faulty = check()
        self.require_frozen_unchanged("Nothing was spent.")
        if faulty:
            raise UserError(
                f"The gradient of {adapters.first_few(faulty)} cannot be taken unit by unit. Check that the weights "
                "are finite, and that no hook of yours mixes a batch's rows, draws random numbers or reads these "
                "weights. Else try another device."
            )

    def require_idle_start(self, side: str, adapter: LoraConfig) -> None:
        """Refuse an adapter on the frozen tower `side` if adding it has changed that tower already."""
        encoder, start = self.encoder, adapter.init_lora_weights
        projection = encoder.family.projections.get(side)
        parts = nn.ModuleList([encoder.tower(side), *([encoder.model.get_submodule(projection)] if projection else [])])
        if start not in (True, "gaussian") and any(isinstance(layer, LoraLayer) for layer in parts.modules()):
            raise UserError(
                f"init_lora_weights={start!r} changes the {side} tower, which --freeze is to keep. Load the model "
                "anew, and leave that tower out of target_modules or use the default start."
            )

    def require_frozen_unchanged(self, outcome: str) -> None:
        """Refuse a model in which a frozen tensor has changed, as it may hold data. `outcome` ends the message."""
        own, tensors = set(self.state.values()), self.encoder.model.state_dict(keep_vars=True)
        differing = self._digests().items() - self._first_digests.items()
        if changed := [name for name, _ in differing if tensors[name] not in own]:
            raise UserError(
                f"{adapters.first_few(sorted(changed))} changed but does not train, so the model stores what it sees, "
                f"which ε would not cover. Remove the hook or callback that does it, and load the model anew. {outcome}"
            )

    @torch.no_grad()
    def find_shortcuts(self, sides: Iterable[str]) -> None:
        """Let `cheaper_pass` take the most short cuts that change none of these towers' embeddings."""
        for side in sides:
            inputs = self._trial_rows(side, slice(2 if side == "text" else 1))  # captions differ in length
            plain, earlier = self.encoder.embed(side, inputs), self.shortcuts.get(side)
            for skips_tokens in [False] if earlier and not earlier.skips_tokens else [True, False]:
                self.shortcuts[side] = Shortcuts(self.encoder, side, self.taps.by_rule, skips_tokens=skips_tokens)
                if towers.gives(plain, partial(self._embed, side, inputs, Tape())):
                    break
            else:
                del self.shortcuts[side]

    def divergence(self) -> str | None:
        """Say which trained weight has grown past any sound size, if one has."""
        for name, tensor in self.trained.items():
            if (size := _largest(tensor)) > self._limits[name]:
                return f"a weight of {name!r} has reached {size:.2g}"
        return None

    @contextmanager
    def nonzero_weights(self) -> Iterator[None]:
        """Give random values to trained tensors that are zero, for a trial. Zeros would hide rounding and gradients."""
        zeros = [tensor.data for tensor in self.trained.values() if not tensor.any()]
        public = torch.Generator().manual_seed(0)
        for tensor in zeros:
            tensor.copy_(0.01 * torch.randn(tensor.shape, generator=public))
        try:
            yield
        finally:
            for tensor in zeros:
                tensor.zero_()

    def cheaper_pass(
        self, side: str, tape: Tape | None, texts: Inputs | None = None, *, fixed_shapes: bool = True
    ) -> AbstractContextManager[None]:
        """Return a context for one tower's pass, with its short cuts and any recomputing. With no `tape`, it is plain.

        Without `fixed_shapes`, the captions' lengths may decide the shapes of its products.
        """
        if tape is None:
            return nullcontext()
        own = self.shortcuts.get(side)
        forwards = own.forwards(tape, texts, fixed_shapes=fixed_shapes) if own else {}
        for block in self.recomputed_blocks if torch.is_grad_enabled() else ():
            forwards[block] = recomputed(forwards.get(block, block.forward))
        return replacing(forwards)

    @contextmanager
    def unchanged_weights(self) -> Iterator[None]:
        """Promise that no weight changes within, so that adapters are merged once and not in each pass."""
        starting = [own for own in self.shortcuts.values() if own.kept is None]
        for own in starting:
            own.kept = {}
        try:
            yield
        finally:
            for own in starting:
                own.kept = None

    def apply_head(self, side: str, embeddings: torch.Tensor, tape: Tape | None = None) -> torch.Tensor:
        """Return a tower's embeddings after its head map or the projector, if any. `tape` records their gradient."""
        weight = self.head_maps.get(side, self.projector)
        if weight is None:
            return embeddings
        mapped = tape.linear(embeddings, weight) if tape else embeddings @ weight.T.to(embeddings)
        return embeddings + mapped if self.head_maps else mapped

    @contextmanager
    def adapter(self) -> Iterator[Any]:
        """Yield the peft model to be saved (None for `--tune full`), and then merge it into the plain model."""
        self._fold_head_maps()
        if self._peft_model is not None and self._peft_model is self.encoder.peft_model:
            self._peft_model = copy.deepcopy(self._peft_model)  # merging would take the user's own apart
            for tensor in self._held_back:
                tensor.requires_grad_()
        yield self._peft_model
        self.is_merged, self.shortcuts = True, {}
        if self._peft_model is not None:
            self.encoder.model = _merged(self._peft_model)
            self._peft_model = None

    def merge(self) -> None:
        """Merge the head and the adapter into the plain model."""
        with self.adapter():
            pass

    def kept_towers(self) -> dict[str, str]:
        """Return the fingerprint of each tower that, now merged, is the base model's and has its preprocessing."""
        encoder = self.encoder
        loaded_otherwise = {"image": encoder.is_resized, "text": encoder.saved_eos is not None}
        same = {side: own for side, own in encoder.fingerprints().items() if own == self.base_fingerprint[side]}
        return {side: own for side, own in same.items() if not loaded_otherwise[side]}

    @torch.no_grad()
    def _fold_head_maps(self) -> None:
        """(I + M)(Wx + b) = Wx + b + M·Wx + M·b: a LoRA of full rank with A = W, B = M and a bias of M·b."""
        model = self.encoder.model
        maps = {self.encoder.family.projections[side]: weight for side, weight in self.head_maps.items()}
        self.head_maps = nn.ParameterDict()
        if self._peft_model is not None or not maps:  # an adapter has its own copy of each projection
            for name, weight in maps.items():
                for tensor in model.get_submodule(name).modules_to_save["default"].parameters():
                    tensor.copy_(tensor + weight @ tensor if weight.any() else tensor)
            return
        with_bias = any(model.get_submodule(name).bias is not None for name in maps)
        self._wrap(adapters.exactly(list(maps), self.encoder.width, lora_bias=with_bias))
        for name, weight in maps.items():
            layer = model.get_submodule(name)
            layer.lora_A["default"].weight.copy_(layer.base_layer.weight)
            layer.lora_B["default"].weight.copy_(weight)
            if with_bias:
                layer.lora_B["default"].bias.copy_(weight @ layer.base_layer.bias)


@torch.no_grad()
def _merged(peft_model: Any) -> Any:
    """Merge an adapter. A layer that it adds nothing to keeps its bits, which fingerprints see: −0 + 0 is +0."""
    layers = (layer for layer in peft_model.modules() if isinstance(layer, LoraLayer))
    idle = (layer for layer in layers if not all(p.any() for p in layer.parameters()))  # a factor may be zero
    before = {tensor: tensor.clone() for layer in idle for tensor in layer.get_base_layer().parameters()}
    model = peft_model.merge_and_unload()
    for tensor, bits in before.items():
        if torch.equal(tensor, bits):
            tensor.copy_(bits)
    return model


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().max())


class Blend:
    """Moves a model between its base and tuned weights. Make it before training, and before a checkpoint is loaded."""

    def __init__(self, tuning: Tuning) -> None:
        self._trained = tuning.trained
        self._start = self._copies()
        self._tuned: dict[str, torch.Tensor] = {}
        factors: dict[str, str] = {}  # each LoRA's A to its B, and B to A, where both train
        for name in self._start:
            if (other := re.sub(r"(lora_(?:embedding_)?)A\.", r"\1B.", name)) != name and other in self._start:
                factors |= {name: other, other: name}
        # A LoRA's change is a product. Where one factor starts at zero, scaling that one alone scales the product.
        self._kept_whole = {name for name, other in factors.items() if not self._start[other].any()}
        is_product = any(self._kept_whole.isdisjoint(pair) for pair in factors.items())
        self._is_linear = not (is_product or any("lora_magnitude" in name for name in self._start))

    def require_linear(self) -> None:
        """Refuse an adapter whose change is not linear in its tensors."""
        if not self._is_linear:
            raise UserError(
                "A blend of this adapter is no adapter of its kind: it has DoRA, or does not start at zero. "
                "Drop --blend, or use a new LoRA with the default start."
            )

    @torch.no_grad()
    def set(self, share: float) -> None:
        """Make the model base + `share` × (tuned − base). The tuned weights are those at the first call."""
        self._tuned = self._tuned or self._copies()
        for name, tensor in self._trained.items():
            own_share = 1.0 if share and name in self._kept_whole else share
            tensor.copy_(self._start[name].lerp(self._tuned[name], own_share) if share else self._start[name])

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._trained.items()}
