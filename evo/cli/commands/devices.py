"""The `evo devices` command."""

import sys
from pathlib import Path

import typer

from evo._util.requirements import declared_requirements, extra_advice
from evo._util.text import plain
from evo.cli import options
from evo.cli.console import print_problem, print_report, print_text

_GPU_EXTRAS = {
    "tensorrt": "NVIDIA RTX 30 or later",
    "openvino": "Intel",
    "webgpu": "Any card (on Linux, with Vulkan)",
}


_CONFIG = options.Flag(Path, "Also list this config's profiles and remote devices.", "FILE")


@options.with_flag_groups(
    options.FlagGroup("Config", {"config": _CONFIG, "profile": options.CONFIG.flags["profile"]})
)
def devices(
    flags: options.Flags,
    as_json: options.Json = False,
) -> None:
    """List the devices and their formats (the preferred one first), and try each real one.

    Also check the installed onnxruntime and OpenCV, and print the commands that repair them. With
    --json these are in `problems`, each with a `reason` and `commands`.
    """
    from evo.cli.installation import find_problems

    problems = find_problems()
    try:
        from evo.backends.selection.survey import survey
        from evo.cli.engines import read_runtime_flags

        report = survey(read_runtime_flags(flags).catalogue)
    except Exception as error:  # a damaged native library raises anything
        if not problems:
            raise
        print_problem("error", f"Cannot try the devices: {error}")
        report = None

    if as_json:
        print_report((plain(report) if report else {"devices": []}) | {"problems": problems}, True)
    else:
        sections: list[object] = [report] if report else []
        if problems:
            sections += problems
        elif report and not any(
            row.name.partition(".")[0] == "GPU" and row.status == "real" for row in report.devices
        ):
            sections.append(_gpu_advice())
        print_text("\n\n".join(map(str, sections)))
    if report is None:
        raise typer.Exit(2)


def _gpu_advice() -> str:
    """Say how to install each backend that can drive a GPU on this operating system."""
    from evo.cli.installation import switch_commands

    lines = ["To use a real GPU, install its driver and one backend."]
    for extra, cards in _GPU_EXTRAS.items():
        if declared_requirements(extra):
            lines.append(f"{cards}: {extra_advice(extra)}.")
    builds = {}
    if sys.platform != "darwin":
        builds["NVIDIA, through CUDA"] = "onnxruntime-gpu[cuda,cudnn]"
    if sys.platform == "win32":
        builds["Any card, through DirectML"] = "onnxruntime-directml"
    for cards, build in builds.items():
        lines.append(f"{cards}: change to another build of onnxruntime, with")
        lines += [f"    {command}" for command in switch_commands(build)]
    return "\n".join(lines)
