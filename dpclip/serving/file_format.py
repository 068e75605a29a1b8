"""What `embed` and `search` both know of a file of embeddings."""

FORMAT_VERSION, METADATA_KEY = 1, b"dpclip"
ARE_PRIVATE = (
    "Embeddings of private data are private, whatever the model's ε: each one reveals its own input. "
    "Protect this file, and any index of it, like the data itself."
)
ROWS_AT_ONCE = 8192
