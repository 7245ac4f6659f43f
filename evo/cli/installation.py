"""Finds a damaged onnxruntime or OpenCV, and the commands that repair it.

Each library comes in several builds, such as onnxruntime and onnxruntime-gpu. To pip they are
unrelated packages, but they write the same files. Installing a second one overwrites part of the
first, and uninstalling either then deletes files that the other needs.
"""

import importlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from evo._util.requirements import DEFAULT_BUILDS, declared_requirements, package_name, pip_command

# For each module, a name that a whole install of it defines.
_SURE_ATTRIBUTES = {"onnxruntime": "InferenceSession", "cv2": "resize"}


@dataclass(frozen=True)
class Problem:
    """A fault in the environment, and the shell commands that repair it, in order."""

    reason: str
    commands: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([self.reason, *(f"    {command}" for command in self.commands)])


def find_problems() -> list[Problem]:
    """Check onnxruntime and OpenCV for several builds, a failing import or an old version."""
    return [problem for module in DEFAULT_BUILDS for problem in _check(module)]


def switch_commands(build: str) -> tuple[str, ...]:
    """Return the commands that replace onnxruntime with another build, which may have extras."""
    installed = [package_name(found.name) for found in _installed_builds("onnxruntime")]
    others = [name for name in installed if name != package_name(build)]
    install = pip_command("install", f"{build}{_requirement('onnxruntime').specifier}")
    return (pip_command("uninstall", *installed), install) if others else (install,)


def _check(module: str) -> Iterator[Problem]:
    builds = _installed_builds(module)
    wanted = _requirement(module)
    if not builds:
        # A build from source or from conda may have no metadata, and is fine if it imports.
        if failure := _import_failure(module):
            reason = f"No package provides {module} ({failure}). To install one:"
            yield Problem(reason, (pip_command("install", str(wanted)),))
        return

    kept = max(builds, key=lambda build: _preference(module, build))
    others = [build for build in builds if build is not kept]
    reinstall = pip_command("install", "--force-reinstall", "--no-deps", _source_of(kept))
    if others:
        names = " and ".join(f"{build.name} {build.version}" for build in builds)
        yield Problem(
            f"{names} are installed together, and overwrite each other's files. "
            f"To keep {kept.name}:",
            (pip_command("uninstall", *(build.name for build in others)), reinstall),
        )
    elif failure := _import_failure(module):
        if module == "cv2" and "cannot open shared object" in failure and _has_windows(kept):
            yield Problem(
                f"{kept.name} needs a desktop's libraries, which are missing ({failure}). "
                "To use the build that needs none:",
                (
                    pip_command("uninstall", kept.name),
                    pip_command("install", f"{kept.name}-headless{wanted.specifier}"),
                ),
            )
        else:
            yield Problem(
                f"{kept.name} {kept.version} is installed, but does not import ({failure}). "
                "Uninstalling another build may have deleted its files. To restore them:",
                (reinstall,),
            )
    if not wanted.specifier.contains(kept.version, prereleases=True):
        yield Problem(
            f"{kept.name} is at version {kept.version}, and Evo needs {wanted.specifier}. "
            "To take the newest, if there is a newer one:",
            (pip_command("install", "--upgrade", kept.name),),
        )


def _installed_builds(module: str) -> list[metadata.Distribution]:
    """List the packages that provide a module, in the first folder of `sys.path` that has any.

    One in a later folder, such as the system's, is hidden and not overwritten.
    """
    for folder in sys.path:
        builds = [
            package
            for package in metadata.distributions(path=[folder])
            if _provides(package, module)
        ]
        if builds:
            return sorted(builds, key=lambda build: build.name)
    return []


def _provides(package: metadata.Distribution, module: str) -> bool:
    """Return whether a package installed the module's own files, as a plugin does not."""
    # The text is read, since from Python 3.12 `package.files` leaves out files that were deleted.
    record = (package.read_text("RECORD") or "").splitlines()
    return any(line.startswith(f"{module}/__init__.py,") for line in record)


def _preference(module: str, build: metadata.Distribution) -> tuple[bool, bool, bool]:
    """Rank a build: the one that the user chose beats Evo's own, and a fuller one a smaller."""
    name = package_name(build.name)
    return name != DEFAULT_BUILDS[module], "contrib" in name, "headless" not in name


def _has_windows(build: metadata.Distribution) -> bool:
    """Return whether this is a build of OpenCV with `imshow`, and so has a headless twin."""
    return package_name(build.name) in ("opencv-python", "opencv-contrib-python")


def _source_of(build: metadata.Distribution) -> str:
    """Return what to give pip to get this same build again: its wheel's URL, or its version."""
    origin = json.loads(build.read_text("direct_url.json") or "{}")
    return origin["url"] if "archive_info" in origin else f"{build.name}=={build.version}"


def _requirement(module: str) -> Requirement:
    """Return Evo's requirement for a module, which has the oldest version that it supports."""
    package = DEFAULT_BUILDS[module]
    declared = (line for line in declared_requirements() if package_name(line) == package)
    return Requirement(next(declared, package))


def _import_failure(module: str) -> str | None:
    """Import a module, and return why that failed, if it did."""
    try:
        # Without its `__init__.py`, the folder still imports, as an empty namespace package.
        getattr(importlib.import_module(module), _SURE_ATTRIBUTES[module])
    except Exception as error:  # a native library that does not load raises anything
        return " ".join(str(error).split())
    return None
