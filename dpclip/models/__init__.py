"""The user's own transformers model: loading it, running it behind one interface, and choosing what trains."""
