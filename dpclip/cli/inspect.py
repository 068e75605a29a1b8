"""`dpclip inspect`"""

from dpclip.cli.command import Command, Report
from dpclip.config import DPConfig


def inspect(config: DPConfig) -> Report:
    from dpclip.data.inspection.report import inspect_data

    if not (config.data and (config.model or config.account)):
        return inspect_data(config)
    from dpclip.models.loading import load_encoder  # slow to import, and needed only for tokens and the rule for keys
    from dpclip.release.lineage import ancestors_of, run_of, with_image_key

    if not config.model:
        return inspect_data(with_image_key(config, []))
    encoder = load_encoder(config.model, how=config)
    config = with_image_key(config, ancestors_of(encoder))
    return inspect_data(
        config, encoder.processor.tokenizer, lower_case=encoder.family.lower_case, base_run=run_of(encoder)
    )


COMMAND = Command(
    "inspect", "Show what training would see, given the flags of train. The output is private.", inspect, DPConfig
)
