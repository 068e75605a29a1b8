"""`dpclip inspect`"""

from dpclip.cli.command import Command, Report
from dpclip.config import DPConfig


def inspect(config: DPConfig) -> Report:
    from dpclip.data.inspection import inspect_data

    if not (config.data and (config.model or config.has_budget)):
        return inspect_data(config)
    # These are slow to import, and needed only for tokens, the rule for keys and the budget.
    from dpclip.models.loading import load_encoder
    from dpclip.release.lineage import ancestors_of, run_of, with_image_key
    from dpclip.training import auto

    encoder = load_encoder(config.model, how=config) if config.model else None
    config = with_image_key(config, ancestors_of(encoder) if encoder else [])
    if encoder:
        tokenizer, lower_case = encoder.processor.tokenizer, encoder.family.lower_case
        found = inspect_data(config, tokenizer, lower_case=lower_case, base_run=run_of(encoder))
    else:
        found = inspect_data(config)
    if config.method != "auto" or not config.has_budget or "no-gain" in config.accept:
        return found
    return found.refusing(list(auto.no_gain(auto.planned(config, found.units, encoder))))


COMMAND = Command(
    "inspect", "Show what training would see, given the flags of train. The output is private.", inspect, DPConfig
)
