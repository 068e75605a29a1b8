"""The release, apart from `dpclip` itself so that any module may import it."""

__version__ = "0.2.0"
