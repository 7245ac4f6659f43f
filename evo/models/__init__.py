"""Finding a model: files, the hub, built-in models, their metadata and the cache."""
