"""The subcommands, one file each, which parse flags and call the library."""
