from dpclip.privacy.sketch import AnchoredMechanism

__all__ = ["AnchoredMechanism"]
