"""Reads Evo's own requirements, and words the commands that install packages.

`python -m evo.requirements` runs before any dependency is installed, so importing this module needs
only the standard library.
"""

import importlib.util
import re
import shlex
import sys

DEFAULT_BUILDS = {"onnxruntime": "onnxruntime", "cv2": "opencv-python-headless"}
"""The modules that several packages provide, each with the package that Evo depends on."""

_EXTRA_MARKER = re.compile(r"""(?:;| and) extra == ['"]([\w.-]+)['"]$""")


def declared_requirements(extra: str | None = None) -> list[str]:
    """Return the requirements that an extra adds, or by default those of a plain install.

    The list is empty for an unknown extra, and if Evo runs from a clone without being installed.
    """
    from importlib import metadata  # which is slow to import

    try:
        lines = metadata.requires("evo-engine") or []
    except metadata.PackageNotFoundError:
        return []
    found = []
    for line in lines:
        marker = _EXTRA_MARKER.search(line)
        if (marker[1] if marker else None) == extra:
            found.append(_EXTRA_MARKER.sub("", line))
    return found


def package_name(requirement: str) -> str:
    """Return the name that a requirement starts with, in its normal spelling."""
    name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def pip_command(action: str, *arguments: str) -> str:
    """Return a shell command that installs or uninstalls packages for the running interpreter."""
    if importlib.util.find_spec("pip"):
        confirm = ["--yes"] if action == "uninstall" else []
        words = [sys.executable, "-m", "pip", action, *confirm]
    else:  # uv makes environments without pip
        words = ["uv", "pip", action, "--python", sys.executable]
    return " ".join(map(_quote, [*words, *arguments]))


def extra_advice(extra: str) -> str:
    """Return the end of a sentence that tells the user to install one of Evo's extras, and how.

    The command names the extra's packages. Asking for `evo-engine[extra]` would also bring back
    Evo's own builds of onnxruntime and OpenCV, on top of any that the user has chosen instead.
    """
    from packaging.markers import Marker

    packages = []
    for requirement in declared_requirements(extra):
        package, _, marker = requirement.partition(";")
        if not marker or Marker(marker).evaluate():
            packages.append(package)
    if not packages:
        return f"install Evo's `{extra}` extra, as docs/installing.md says"
    return f"install Evo's `{extra}` extra, with `{pip_command('install', *packages)}`"


def _quote(word: str) -> str:
    if sys.platform == "win32":  # where cmd does not understand single quotes
        return f'"{word}"' if re.search(r"[\s<>&|^(),;]", word) else word
    return shlex.quote(word)
