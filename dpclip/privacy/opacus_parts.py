"""What dpclip takes from Opacus, whose import would otherwise set up the logging of the user's whole program."""

import logging

# `logging.basicConfig`, which Opacus calls, does nothing while the root logger has a handler.
logging.root.addHandler(_placeholder := logging.NullHandler())
try:
    from opacus.accountants import PRVAccountant, RDPAccountant
    from opacus.accountants.analysis import prv
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["PRVAccountant", "RDPAccountant", "compute_rdp", "get_privacy_spent", "prv"]
