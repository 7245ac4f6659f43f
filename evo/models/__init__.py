"""Finding a model (a file, the hub or a built-in one), and settling its recipe and task."""
