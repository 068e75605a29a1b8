"""The one training loop, which every method runs in."""
