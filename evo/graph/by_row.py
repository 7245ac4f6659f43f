"""How a file says that its layers find each row's 8-bit range as they run. This imports no onnx."""

MARK = "/by_row"
"""Is in the name of such a layer's weights."""

BY_ROW_KEY = "evo.by_row"
"""The metadata entry that says whether "all" of the quantised layers are such, or "some"."""

UNCHECKED_KEY = "evo.unchecked"
"""The metadata has this entry if the file was converted without an accuracy check."""

STEPS = 254
"""A row's range has this many, so that moving zero onto a step pushes no value out of a byte."""

LEAST_STEP = 1e-30
"""The step of a row that is all zero. Its inverse is finite."""
