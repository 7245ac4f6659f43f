"""`evo.accelerate`."""

import sys
from types import ModuleType

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as original

from evo._util.text import listing, unknown
from evo.errors import ConfigError, warn
from evo.integrations.dropin import session
from evo.integrations.launcher import FORMATS


def accelerate(format: str = "FP32") -> None:
    """Have `onnxruntime.InferenceSession` make an `evo.InferenceSession` from now on.

    Call it before importing the packages that use onnxruntime. It warns of any that came first.

    format: FP32, or BF16 or I8, which are faster where they apply, and change answers slightly.
    """
    if not isinstance(format, str) or format.upper() not in FORMATS:
        raise ConfigError(f"Cannot accelerate with the {unknown('format', format, FORMATS)}")
    session.format = format.upper()
    if onnxruntime.InferenceSession is session.InferenceSession:
        return
    onnxruntime.InferenceSession = session.InferenceSession
    if late := _packages_with_original():
        warn(
            f"evo.accelerate() came too late for {listing(late, 'and')}, which had imported "
            "onnxruntime's InferenceSession and will go on using it. Call it before that import, "
            "or start the program with `evo accelerate`."
        )


def _packages_with_original() -> list[str]:
    """List the packages that have a name for onnxruntime's class, or a subclass of it."""
    modules = [subclass.__module__ for subclass in original.InferenceSession.__subclasses__()]
    for name, module in sys.modules.copy().items():
        # Reading a lazy module's attributes in the usual way would load it.
        is_module = issubclass(type(module), ModuleType)
        names = object.__getattribute__(module, "__dict__").copy() if is_module else {}
        if any(value is original.InferenceSession for value in names.values()):
            modules.append(name)
    packages = {name.partition(".")[0] for name in modules}
    return sorted(packages - {"evo", "onnxruntime", "__mp_main__"})
