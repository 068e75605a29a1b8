"""Whether a model is worth spending on, or publishing. It is tried on synthetic inputs, so this reveals nothing."""

from collections.abc import Collection, Mapping

import torch
from torch.nn import functional

from dpclip.models.encoder import Encoder
from dpclip.models.synthetic import varied_inputs
from dpclip.utils.devices import exact_float32
from dpclip.utils.errors import Refusal, UserError, refuse
from dpclip.utils.tensor_files import not_finite

CODE = "collapsed-model"
Embeddings = Mapping[str, torch.Tensor]  # by side
_ROUNDING = 1e-5  # of a direction in float32, after many layers
_LEAST_SPREAD_KEPT = 0.01  # of the base model's. That leaves a pretrained tower with cosines above 0.9999.
_CAUSES = {
    "image": "Check its weights and its image processor.",
    "text": "Check its weights, that the tokenizer is its own, and that eos_token_id in its config is the end token.",
}


@torch.no_grad()
def embeddings_of(encoder: Encoder) -> Embeddings:
    """Return each tower's embeddings of a few synthetic inputs, on the CPU."""
    with exact_float32(encoder.device):
        return {side: encoder.embed(side, varied_inputs(encoder, side)).float().cpu() for side in encoder.sides}


def require_usable_base(encoder: Encoder, embeddings: Embeddings, accepted: Collection[str]) -> None:
    """Refuse a model that is not finite, or that has a tower which cannot tell inputs apart."""
    require_finite(encoder.model, "Nothing was spent. Use a base model whose weights are whole.", embeddings)
    reason = "The model's {} tower gives different inputs the same embedding, so nothing was spent. {}"
    collapsed = [side for side, own in embeddings.items() if _spread(own) <= _ROUNDING]
    refuse((Refusal(CODE, reason.format(side, _CAUSES[side])) for side in collapsed), accepted)


def require_finite(model: torch.nn.Module, remedy: str, embeddings: Embeddings | None = None) -> None:
    """Refuse weights or embeddings that are not finite. An embedding's length counts: every user divides by it."""
    if names := not_finite(model.state_dict().items()):
        raise UserError(f"The model has weights that are not finite, as in {names[0]!r}. {remedy}")
    if sides := not_finite((side, own.square().sum(1)) for side, own in (embeddings or {}).items()):
        raise UserError(f"The model's {sides[0]} embeddings are not finite. {remedy}")


def collapsed_sides(base: Embeddings, tuned: Embeddings) -> list[str]:
    """Return the towers that could tell the inputs apart before tuning, and no longer can."""
    spreads = {side: (_spread(base[side]), _spread(tuned[side])) for side in tuned}
    return [
        side
        for side, (before, after) in spreads.items()
        if before > _ROUNDING and after <= max(_ROUNDING, _LEAST_SPREAD_KEPT * before)
    ]


def _spread(embeddings: torch.Tensor) -> float:
    """The largest distance between two directions."""
    return float(torch.pdist(functional.normalize(embeddings.double(), eps=1e-30)).max())
