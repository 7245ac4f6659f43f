"""One thin file for each subcommand."""
