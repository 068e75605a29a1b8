"""Helpers that know nothing of privacy or models: errors, files, progress, devices and processes."""
