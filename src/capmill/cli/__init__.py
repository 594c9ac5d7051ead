"""The `capmill` command: one file for each subcommand."""
