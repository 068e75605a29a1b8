"""Refusing settings that do not fit the model, before any data is read."""

from dpclip.config import DPConfig
from dpclip.methods import METHODS
from dpclip.methods.base import PrivateMethod
from dpclip.models.encoder import Encoder
from dpclip.utils.errors import UserError


def check_settings(config: DPConfig) -> None:
    """Before the model is loaded. Any method that auto picks is private, and is checked once it is known."""
    PrivateMethod.require_budget(config) if config.method == "auto" else METHODS[config.method].check(config)


def require_fitting(config: DPConfig, encoder: Encoder, *, has_peft_config: bool = False) -> None:
    if config.method != "nonprivate":  # its check warns
        METHODS[config.method].check(config)
    if has_peft_config and encoder.peft_model is not None:
        raise UserError("The model is a PeftModel, so it has its adapter. Drop peft_config, or merge that one first.")
    if has_peft_config or encoder.peft_model is not None:
        if config.tune != "lora":
            raise UserError(f"An adapter of your own needs tune='lora', but this run has tune={config.tune!r}. Set it.")
        if config.lora_rank != DPConfig.lora_rank:
            raise UserError("An adapter of your own has its rank, r. Drop lora_rank.")
    if encoder.has_text:
        return
    if config.private_scores or config.blend == "auto":
        raise UserError(
            "This model has no text tower, and so no private scores. Drop --private-scores or --blend auto."
        )
    if METHODS[config.method].takes_negatives or not METHODS[config.method].takes_steps:
        raise UserError(
            f"--method {config.method} needs a text tower, and this model has none. Use gcl, batch or logit."
        )
    if config.trains_head:
        raise UserError(f"This model has no final projection for --tune {config.tune}. Use --tune lora or full.")
    if encoder.is_untrained and config.tune != "full":
        raise UserError("This network starts from random weights, so all of them must train. Use --tune full.")
    if config.freeze:
        raise UserError("This model has one tower, which sees both views. Drop --freeze, or use --last-layers.")
    if config.caption_column or config.templates:
        raise UserError(
            "This model has no text tower, so it reads no text. Drop --caption-column and --templates, "
            "or name a CLIP or SigLIP with --model."
        )
