"""One file a format: source -> `Table`. They share `grids`, `fields`, `text`, `storage` and `refusals`."""
