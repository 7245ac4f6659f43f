"""The live page at /, and the routes under /page/ that only it uses. They are not public.

static/ has its HTML, CSS and ES modules, which are read as the server starts. There is no build
step, and nothing is fetched from elsewhere.
"""
