"""The ways to watch a server: its events, its metrics and its last minutes."""
