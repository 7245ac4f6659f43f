"""Tells the table of sizes which model to compile, without reading the graph in this process."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from evo import cache
from evo._util.tensors import TensorSpec
from evo.backends import isolation
from evo.errors import ModelError
from evo.integrations.dropin.eligibility import DTYPES
from evo.integrations.dropin.model_files import ModelFiles
from evo.models.model import Model, open_model


class SessionSource:
    """`model` and `format` are enough to find code in the cache. `fetch` is for making some."""

    def __init__(self, session: ort.InferenceSession, files: ModelFiles, format: str) -> None:
        self.size = files.size
        self._files, self._asked_format = files, format
        # What is compiled may go by another fingerprint, as after conversion to I8.
        self._key = cache.key_of(files.fingerprint, format, "compiled as")
        fingerprint, self.format = self._read_record() or (files.fingerprint, format)
        inputs, outputs = _specs(session.get_inputs()), _specs(session.get_outputs())
        self.model = Model(files.path, fingerprint, inputs, outputs, {}, quantised=False)

    def fetch(self) -> tuple[Model, str]:
        path = self._files.on_disk()
        model, format = isolation.run_isolated("Reading the model", _open, path, self._asked_format)
        if self._files.on_disk() != path:
            raise ModelError(f"{path} changed while it was being read.")
        cache.write_record(self._key, json.dumps([model.fingerprint, format]))
        return model, format

    def _read_record(self) -> tuple[str, str] | None:
        try:
            fingerprint, format = json.loads(cache.read_record(self._key) or "")
        except (ValueError, TypeError):  # there is none, or it is damaged
            return None
        return fingerprint, format


def _specs(values: Sequence[Any]) -> tuple[TensorSpec, ...]:
    """onnxruntime gives the same empty shape for a scalar as for an unknown rank."""
    return tuple(
        TensorSpec(x.name, tuple(x.shape) or None, np.dtype(DTYPES[x.type])) for x in values
    )


def _open(path: Path, format: str, progress: isolation.Progress) -> tuple[Model, str]:
    """Open the model, in the compiler's process. One that needs calibration for I8 gets FP32."""
    model = open_model(path)
    if format != "I8" or model.quantised:
        return model, format
    from evo.models.resolve import resolve
    from evo.models.spec import ModelSpec
    from evo.precision.convert import quantise_for_engine

    spec = ModelSpec(path)
    try:
        source = replace(resolve(spec), model=model)
        return quantise_for_engine(spec, source, None, threads=1, backend="native"), format
    except ModelError:
        return model, "FP32"
