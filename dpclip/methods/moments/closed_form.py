from dpclip.methods.moments import MAX_TEXTS_PER_IMAGE, ClosedForm

__all__ = ["MAX_TEXTS_PER_IMAGE", "ClosedForm"]
