"""What leaves a run: the files of `RUN/model`, their check, and their way to the Hub."""
