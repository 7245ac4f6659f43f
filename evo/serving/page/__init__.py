"""The live page at /, and the routes under /page/ that only it uses. They are not public."""
