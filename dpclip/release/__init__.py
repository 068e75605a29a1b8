"""What leaves a run: the exported model with its card and privacy record, its verification, and its push to the Hub."""
