"""Prints Evo's requirements, without those that would overwrite your onnxruntime or OpenCV.

pip cannot be told that one package stands in for another, so the two are installed apart:

    pip install --no-deps .
    python -m evo.requirements video serve > evo-requirements.txt
    pip install -r evo-requirements.txt
"""

import argparse
import importlib.util
import sys
from importlib import metadata

from evo._util.requirements import DEFAULT_BUILDS, declared_requirements, package_name


def _has_other_build(module: str) -> bool:
    """Return whether a module is present, from anything but the package that Evo would install."""
    spec = importlib.util.find_spec(module)
    # A folder that an uninstall left behind is found too, but has no origin.
    present = spec is not None and spec.origin is not None
    return present and not list(metadata.distributions(name=DEFAULT_BUILDS[module]))


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m evo.requirements",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help="an extra to include")
    extras = parser.parse_args().extras

    requirements = declared_requirements()
    if not requirements:
        parser.error("Evo is not installed. Run `pip install --no-deps .` in its clone first.")
    known = metadata.metadata("evo-engine").get_all("Provides-Extra", [])
    for extra in extras:
        if extra not in known:
            parser.error(f"Evo has no extra {extra!r}. Its extras are {', '.join(known)}.")
        requirements += declared_requirements(extra)

    for module, package in DEFAULT_BUILDS.items():
        if _has_other_build(module):
            print(f"Leaving out {package}: you have another build of {module}.", file=sys.stderr)
            requirements = [line for line in requirements if package_name(line) != package]
    print(*dict.fromkeys(requirements), sep="\n")


if __name__ == "__main__":
    _main()
