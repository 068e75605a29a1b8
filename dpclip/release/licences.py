"""The licences that the Hub takes on a card. Only the Hub can check one, and a run may have no network."""

from collections.abc import Sequence
from difflib import get_close_matches

from dpclip.utils.errors import Refusal, refuse

# From https://huggingface.co/docs/hub/repositories-licenses, and the Hub's own list of what it accepts.
_IDS = """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5
    cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0
    cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0
    eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
    intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit
    mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openmdw-1.1 openrail openrail++ osl-3.0 other pddl postgresql
    unknown unlicense wtfpl zlib
"""
_KNOWN = _IDS.split()


def require_known_licence(licence: str | None, accept: Sequence[str]) -> None:
    """Refuse a --license that is not on the Hub's list, unless "unknown-license" is accepted: that list grows."""
    if licence and licence.lower() not in _KNOWN:
        close = "".join(f" Did you mean {name}?" for name in get_close_matches(licence.lower(), _KNOWN, 1))
        reason = (
            f"--license {licence} is not among the Hub's ids, so the Hub would refuse the card.{close} "
            "See https://huggingface.co/docs/hub/repositories-licenses, and give `other` for a licence of your own."
        )
        refuse([Refusal("unknown-license", reason)], accept)
