"""What leaves a run: the files of `RUN/model`."""
