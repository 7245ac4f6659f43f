"""Whole programs, under `evo accelerate` and with `evo.accelerate()`."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import evo
from tests import nets
from tests.fakes import HANG
from tests.integrations.dropin.sessions import compiled
from tests.programs import python, run

FEED = {"x": nets.noise(1, 3, 40, 56)}
NO_MODEL = "evo: This process opened no onnxruntime model. Those of its children are not counted.\n"


def script(folder, code, name="app.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return folder / name


def accelerated(*arguments, cwd=None):
    return run("-m", "evo", "accelerate", *arguments, cwd=cwd)


@pytest.mark.parametrize("start", [["app.py"], ["-m", "app"]])
@pytest.mark.parametrize("flags", [["--format", "I8"], ["--format=bf16"]])  # one for each parser
def test_the_program_sees_what_it_would_under_python(tmp_path, monkeypatch, start, flags):
    (site := tmp_path / "site").mkdir()
    script(site, "MARK = 'the one of the user'", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", "."))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    code = """
        import os, signal, sys, sitecustomize
        print(__name__, sys.argv, sys.path, sitecustomize.MARK, "numpy" in sys.modules)
        print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], flush=True)
        os.write(1, b"from C")
        raise LookupError
    """
    script(tmp_path, code)
    arguments = *start, "--format", "json", "--", "-m", "--help", "two words", ""
    ours, plain = accelerated(*flags, *arguments, cwd=tmp_path), run(*arguments, cwd=tmp_path)
    assert "the one of the user" in plain.stdout
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    assert ours.stderr == plain.stderr + NO_MODEL


def test_signals_input_and_the_exit_status_are_the_programs(tmp_path):
    app = script(tmp_path, "print(input(), flush=True); input()")
    command = [sys.executable, "-m", "evo", "accelerate", app]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as child:
        child.stdin.write("hello\n")
        assert child.stdout.readline() == "hello\n"
        child.terminate()
        assert child.wait(HANG) == -signal.SIGTERM
    assert accelerated("sh", "-c", "exit 7").returncode == 7


def test_a_wrong_format_or_script_is_named():
    assert "did you mean 'BF16'?" in accelerated("--format", "BF-16", "app.py").stderr
    done = accelerated("absent.py")
    assert done.returncode == 2 and "can't open file" in done.stderr
    with pytest.raises(evo.ConfigError, match="unknown format 'half'; use 'FP32', 'BF16' or 'I8'"):
        evo.accelerate("half")


@pytest.mark.slow
@pytest.mark.usefixtures("compiling_here")
def test_a_program_and_its_children_run_compiled_and_load_nothing_large(tmp_path):
    model = nets.detector(tmp_path / "net.onnx", shape="1,3,40,56")
    compiled(model, FEED)
    code = f"""
        import gc, multiprocessing, sys, numpy as np
        from onnxruntime import InferenceSession
        session = InferenceSession({str(model)!r})

        def work(drops=False):
            global session
            session.run(None, {{"x": np.ones((1, 3, 40, 56), "f")}})
            print(session._InferenceSession__usage.compiled.count, flush=True)
            if drops:
                del session
                gc.collect()

        if __name__ == "__main__":
            work()
            for method in "fork", "spawn":
                child = multiprocessing.get_context(method).Process(target=work, args=[True])
                child.start(), child.join()
                assert child.exitcode == 0
            print(sorted({{"onnx", "cv2", "llvmlite", "threadpoolctl"}} & sys.modules.keys()))
    """
    done = accelerated(script(tmp_path, code))
    assert done.stdout.split() == ["1", "2", "1", "[]"]
    assert done.stderr.splitlines()[-1].startswith("evo: net.onnx: 1 of 1 call ran compiled, timed")
    assert done.stderr.count("evo: ") == 1


def test_a_forked_child_may_use_and_drop_the_sessions_of_uncompiled_stages(model):
    code = f"""
        import gc, os, pathlib, signal, numpy as np
        from evo.backends.arithmetic import Arithmetic
        from evo.backends.onnxruntime import options, sessions
        from evo.models.model import open_model
        pool = sessions.sessions_for(open_model(pathlib.Path({str(model)!r})), Arithmetic())
        call = {{"x": np.ones((1, 3, 40, 56), "f")}}, 2, options.run_options()
        expected = pool.run(*call)["y"]
        if not os.fork():
            signal.alarm(20)
            assert (pool.run(*call)["y"] == expected).all()
            del pool
            gc.collect()
        else:
            print(os.wait()[1])
    """
    assert python(code) == "0\n"


@pytest.mark.slow
def test_from_a_cold_cache_the_code_comes_from_a_child(model, tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    code = f"""
        import sys, time, numpy as np, evo
        session = evo.InferenceSession(open({str(model)!r}, "rb").read())
        sizes = session._InferenceSession__accelerator.sizes
        sizes._compile_seconds, feed = 0, {{"x": np.ones((1, 3, 128, 128), "f")}}
        while not sizes.outcomes:
            session.run(None, feed), time.sleep(0.1)
        session.run(None, feed)
        print(*sizes.outcomes.values(), {{"onnx", "cv2", "llvmlite"}} & sys.modules.keys())
    """
    done = accelerated(script(tmp_path, code))
    assert "Evo's own" in done.stdout and done.stdout.endswith(" set()\n"), done.stderr
    assert done.stderr.startswith("evo: A model of") and done.stderr.count("\n") == 1


def test_the_exit_ends_a_compile_and_records_the_attempt(model, tmp_path):
    code = f"""
        import json, time, numpy as np, onnxruntime
        from evo.backends import isolation
        from evo.backends.sizes import background
        isolation._CHILD_PROGRAM = "import time; time.sleep(600)"
        session = onnxruntime.InferenceSession({str(model)!r})
        session._InferenceSession__accelerator.sizes._compile_seconds = 0
        while not (background._job and background._job.child._process):
            session.run(None, {{"x": np.ones((1, 3, 128, 120), "f")}})
        session.run(None, {{"x": np.ones((1, 3, 128, 120), "f")}})
        print(background._job.child._process.pid)
    """
    done = accelerated(script(tmp_path, code))
    assert not psutil.pid_exists(json.loads(done.stdout))
    assert "The compiler had not finished" in done.stderr
    costs = evo.InferenceSession(model)._InferenceSession__accelerator.sizes._tally._costs
    assert costs[((1, 3, 128, 120),)].attempts == 1


def test_accelerate_names_the_packages_that_came_first_and_spares_evos_own(model, tmp_path):
    script(tmp_path, "from onnxruntime import InferenceSession as Session", "by_name.py")
    script(tmp_path, "import onnxruntime\nclass Own(onnxruntime.InferenceSession): ...", "heir.py")
    script(tmp_path, "import onnxruntime", "in_time.py")
    code = f"""
        import warnings, evo, by_name, heir, in_time
        with warnings.catch_warnings(record=True) as caught:
            evo.accelerate(), evo.accelerate()
        print(*(warning.message for warning in caught))
        assert in_time.onnxruntime.InferenceSession is evo.InferenceSession
        from evo.backends.onnxruntime.options import cpu_session
        assert type(cpu_session({str(model)!r}, None)) is by_name.Session
    """
    assert python(code, cwd=tmp_path) == (
        "evo.accelerate() came too late for by_name and heir, which had imported onnxruntime's "
        "InferenceSession and will go on using it. Call it before that import, or start the "
        "program with `evo accelerate`.\n"
    )
