"""The event store: one SQLite file, which one process writes and any number read."""
