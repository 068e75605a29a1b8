"""Sources become tables (`sources`), tables become `records`, and records become `units` and their pairs."""
