"""Running engines for other processes."""
