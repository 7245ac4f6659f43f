"""Compiles a model for an Intel GPU or NPU, and keeps the result in Evo's cache.

OpenVINO's own cache is pointed at one entry of Evo's, which puts it under the size limit. After a
driver's update, OpenVINO adds a file there. The entry then counts as damaged, and is rebuilt.
"""

import sys
from pathlib import Path
from typing import Any

import openvino as ov

from evo import cache
from evo.models.model import Model

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and shape of each input. If it is empty, the model's own shapes stand."""


def compile_cached(
    core: ov.Core, model: Model, path: Path, device: str, settings: dict[str, Any], shapes: Shapes
) -> ov.CompiledModel:
    """Compile the graph at `path`, which was made from `model`, unless the cache has the result."""
    graph = core.read_model(path)
    if shapes:
        by_name = dict(shapes)
        graph.reshape(
            {
                index: ov.PartialShape(list(by_name[input_name(model, port.names)]))
                for index, port in enumerate(graph.inputs)
            }
        )
    if graph.is_dynamic():  # its kernels are compiled as frames arrive, and entries cannot grow
        return core.compile_model(graph, device, settings)

    def compile_in(folder: Path) -> ov.CompiledModel:
        # OpenVINO's key covers the graph, so each attempt must start from an untouched one.
        return core.compile_model(graph.clone(), device, settings | {"CACHE_DIR": str(folder)})

    key = cache.key_of(path.parent.name, device, settings, shapes)
    entry = cache.entry if sys.platform == "win32" else cache.private_entry
    return compile_in(entry("native", key, compile_in, model.lease))


def input_name(model: Model, port_names: set[str]) -> str:
    """Return the model's name for one of OpenVINO's inputs, which may have an output's name too."""
    return next(spec.name for spec in model.inputs if spec.name in port_names)
