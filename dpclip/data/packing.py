"""The former home of `Packer`."""

from dpclip.data.readers.storage import Packer

__all__ = ["Packer"]
