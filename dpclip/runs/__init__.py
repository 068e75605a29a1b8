"""The life cycle of whatever spends privacy, and a run's folder. Start at `job.py`."""
