"""Makes the keys of entries, so that nothing made by other code is ever used."""

import functools
import sys
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from importlib.util import find_spec
from pathlib import Path

import xxhash

from evo.cache.checksums import checksum, digest

_LIBRARIES = ("llvmlite", "numpy", "onnx", "onnxruntime", "openvino")


def key_of(*content: object) -> str:
    """Return the key of what Evo makes from `content`, which is any values that JSON can hold.

    The key also covers Evo's own code, and the versions of the libraries that it makes things with.
    """
    return digest(content, evo_version(), library_versions())


@functools.cache
def evo_version() -> str:
    """Hash Evo's code, which also tells apart two checkouts of one release.

    A frozen program may have only the data files, and keep the modules in its executable.
    """
    files = list(_code_files(resources.files("evo")))
    hashes = [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files]
    if not any(file.name.startswith("__init__.py") for file in files):
        hashes.append(checksum(Path(sys.executable)))
    return digest(hashes)


@functools.cache
def library_versions() -> list[str]:
    """List the installed versions, as in `onnxruntime_gpu-1.24.4.dist-info`.

    Importing the libraries to ask them would take longer than opening a cached model does.
    """
    origins = {name: spec.origin for name in _LIBRARIES if (spec := find_spec(name))}
    folders = {name: Path(origin).parent.parent for name, origin in origins.items() if origin}
    return sorted({info.name for name in folders for info in folders[name].glob(f"{name}*-info")})


def _code_files(folder: Traversable) -> Iterator[Traversable]:
    """Yield a package's source or bytecode in a fixed order, from a folder or a zip file."""
    for item in sorted(folder.iterdir() if folder.is_dir() else (), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc", ".ll")):
            yield item
        elif item.name != "__pycache__":
            yield from _code_files(item)
