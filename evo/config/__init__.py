"""Config files: their schema, opening their engines, and writing one."""
