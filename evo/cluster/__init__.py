"""Running engines on a Ray cluster. Ray does the distributing."""
