"""The licence on the card: the one that the user names, or else the base model's."""

import logging
from pathlib import Path

from huggingface_hub import ModelCard, hf_hub_download

from dpclip.utils.errors import first_line
from dpclip.utils.hub import is_hub_id

logger = logging.getLogger(__name__)


def licence_metadata(named: str | None, base_model: str, commit: str | None = None) -> dict[str, str]:
    """Empty if neither is known: a licence is never made up."""
    if named:
        return {"license": named.lower()}
    try:
        file = Path(base_model, "README.md")
        if is_hub_id(base_model):
            file = Path(hf_hub_download(base_model, file.name, revision=commit))
        if not (base_model and file.is_file()):
            return {}
        found = ModelCard.load(file, ignore_metadata_errors=True).data.to_dict()
    except Exception as error:  # the HTTP client's errors share no base class, and none may cost a finished run
        logger.warning("The card names no licence: cannot read the base model's (%s).", first_line(error))
        return {}
    fields = {name: found.get(name) for name in ("license", "license_name", "license_link")}
    if not str(fields["license_link"]).startswith("https://"):  # a file of the base model's repository
        del fields["license_link"]
    return {name: value for name, value in fields.items() if isinstance(value, str)}
