"""Fine-tuning. `trainer.py` is a whole run from top to bottom, and `engine.py` the one loop that every method uses."""
