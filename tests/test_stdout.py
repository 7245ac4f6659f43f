"""Nothing that a library prints, from Python or from C, reaches standard output."""

import json
import sys
import textwrap
import threading

import pytest

from evo._util.stdout import diverting_stdout
from tests.programs import run

NOISY_GPU = """
    import ctypes, os, sys, threading, evo
    from evo.backends.selection import hardware
    from evo.backends import registry
    from evo.backends.onnxruntime.provider import Provider

    def chatter():
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")

    def configure(options, format):
        chatter()
        return ["CPUExecutionProvider"]

    def open_card():
        chatter()
        return Provider("CPUExecutionProvider", configure)

    card = hardware.Hardware("A card", "CUDA", 1, 1, open_card)
    hardware._discover = lambda kind: hardware._Listing([card] * (kind == "GPU"), {})
    registry.installed_for = lambda kind: []
    del os.environ["EVO_VISIBLE_GPUS"]
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="it calls the C library")


def with_noisy_gpu(code):
    done = run("-c", textwrap.dedent(NOISY_GPU) + code)
    assert done.returncode == 0, done.stderr
    assert "from Python\n" in done.stderr
    assert "from C\n" in done.stderr
    return done.stdout


@posix
def test_a_program_prints_only_its_own_lines(double):
    code = f"print(1)\nevo.Engine({str(double)!r}, 'FP32:GPU').close()\nprint(2)"
    assert with_noisy_gpu(code) == "1\n2\n"


@posix
def test_a_command_prints_only_json_even_with_other_threads():
    printed = with_noisy_gpu(
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "sys.argv = ['evo', 'devices', '--json']\n"
        "import evo.cli; evo.cli.main()"
    )
    assert json.loads(printed)["devices"][0]["reason"] == "A card ran a tiny model"


def test_other_threads_keep_their_output_whichever_finishes_first(capsys):
    entered, leave, before = threading.Event(), threading.Event(), sys.stdout

    def other():
        print("the host's")
        with diverting_stdout():
            entered.set()
            leave.wait(30)
            print("another library's")

    thread = threading.Thread(target=other)
    with diverting_stdout():
        thread.start()
        entered.wait(30)
        print("a library's")
    print("the host's again")
    leave.set()
    thread.join()
    assert sys.stdout is before
    assert capsys.readouterr() == (
        "the host's\nthe host's again\n",
        "a library's\nanother library's\n",
    )
