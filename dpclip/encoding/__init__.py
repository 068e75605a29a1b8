"""From rows to tensors to embeddings: decoding images, caching frozen layers, and running the towers."""
