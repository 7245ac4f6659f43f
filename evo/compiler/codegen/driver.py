"""The function that runs a program's steps and shares them between threads: see driver.ll."""

from importlib import resources
from string import Template

from evo.compiler.target import Target

_PAUSE = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
}


def driver_module(target: Target) -> str:
    text = resources.files(__package__).joinpath("driver.ll").read_text(encoding="utf-8")
    pause = _PAUSE[target.triple.partition("-")[0]]
    return Template(text).substitute(pause=pause, pieces_per_thread=8, spins_before_yield=1000)
