"""From rows to tensors to embeddings."""
