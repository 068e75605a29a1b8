"""The life cycle of whatever spends privacy."""
