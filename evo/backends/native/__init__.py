"""The backend that runs a model with Evo's own CPU kernels, leaving the rest to onnxruntime."""

from evo.backends.native import store
from evo.backends.native.runner import NativeRunner
from evo.errors import DeviceError
from evo.models.model import Model


class NativeBackend:
    """Compiles models. Raises DeviceError if the compiler fails, or its code cannot be loaded."""

    def load(self, model: Model, format: str) -> NativeRunner:
        try:
            return NativeRunner(model, format, store.compile_cached(model, format))
        except OSError as error:
            raise DeviceError(f"Its code cannot be loaded: {error}.") from None


def cpu_backend() -> NativeBackend:
    return NativeBackend()
