"""The user's own transformers model behind one interface, and the choice of what trains."""
