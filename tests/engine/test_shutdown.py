"""Exits, signals and forks, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests import clips, nets
from tests.fakes import until
from tests.marks import slow
from tests.programs import python

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@pytest.mark.parametrize("backend", ["onnxruntime", slow("openvino")])
@pytest.mark.parametrize("mode", ["latency", slow("throughput")])
def test_exit_does_not_wait_for_a_layer_that_cannot_be_stopped(tmp_path, request, backend, mode):
    """The one convolution would take hours."""
    if backend == "openvino":
        request.getfixturevalue("openvino")
    text = "g (float[1,1,6000,6000] x) => (float[1,1,5001,5001] y) { y = Conv(x, f) }"
    model = nets.save(tmp_path / "m.onnx", text, f=nets.noise(1, 1, 1000, 1000))
    printed = python(f"""
        import atexit, time, numpy as np, evo
        atexit.register(print, "the host's own clean-up")
        engine = evo.Engine({str(model)!r}, run_mode={mode!r}, backend={backend!r})
        future = engine.submit(np.ones((1, 1, 6000, 6000), "f"))
        while not future.running():
            time.sleep(0.01)
        time.sleep(1)
        print(future.running())
    """)
    assert printed == "True\nthe host's own clean-up\n"


def test_a_layer_that_ends_while_python_shuts_down_does_not_abort_it(tmp_path):
    text = "g (float[1,1,600,600] x) => (float[1,1,501,501] y) { y = Conv(x, f) }"
    model = nets.save(tmp_path / "m.onnx", text, f=nets.noise(1, 1, 100, 100))
    printed = python(f"""
        import time, numpy as np, evo, evo.engine.shutdown
        evo.engine.shutdown._EXIT_TIMEOUT_S = 0
        engine = evo.Engine({str(model)!r}, backend="onnxruntime")
        x = np.ones((1, 1, 600, 600), "f")
        class SlowToGo:
            def __del__(self, sleep=time.sleep, seconds=engine.infer(x).timing.inference):
                sleep(2 * seconds)
        last, future = SlowToGo(), engine.submit(x)
        while not (future.running() or future.done()):
            time.sleep(0.01)
        time.sleep(0.1)
        print("leaving")
    """)
    assert printed == "leaving\n"  # and the status is 0


@posix
@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGINT, "file"),
        (signal.SIGTERM, "stalled pipe"),
        slow(signal.SIGTERM, "file"),
        slow(signal.SIGINT, "stalled pipe"),
    ],
)
def test_a_signal_ends_a_busy_run_and_leaves_whole_lines(colours, tmp_path, number, target):
    clip, output = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 2000), tmp_path / "out.jsonl"
    (tmp_path / "hung.toml").write_text(
        'name = "HUNG"\nformats = ["FP32"]\nclock_mhz = 1\nmacs_per_cycle.default = 1\n'
        f"streams = 8\nfaults.hang_after = {300 if target == 'file' else 10**6}"
    )
    command = [sys.executable, "-m", "evo", "run", colours, *[clip] * 4, "--color", "rgb"]
    command += ["--devices", "FP32:HUNG", "--profile", tmp_path / "hung.toml"]
    command += ["--output", output] if target == "file" else ["--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL), **pipes
    ) as run:
        if target == "file":
            until(lambda: output.exists() and output.read_text().count("\n") > 250)
        else:
            run.stdout.peek(1)
        time.sleep(1)  # for every queue to fill
        run.send_signal(number)
        assert run.wait(10) == 128 + number  # sooner than the hung device's timeout
        text = output.read_text() if target == "file" else run.stdout.read().decode()
        assert b"Traceback" not in run.stderr.read()
    assert text.endswith("\n")
    assert {json.loads(line)["error"] for line in text.splitlines()} == {None}


@posix
@pytest.mark.slow
def test_children_forked_under_load_open_their_own_engines_and_exit(double):
    printed = python(f"""
        import os, sys, threading, warnings, numpy as np, evo
        warnings.simplefilter("ignore")
        x, model = np.ones(1, "f"), {str(double)!r}
        engine = evo.Engine(model, "FP32:CPU,GPU")
        results = engine.map(iter(lambda: {{"x": x}}, None))
        next(results)
        def churn():
            while True:
                with evo.Engine(model, runtime=evo.Runtime()) as other:
                    other.submit(x), engine.infer(x)
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(10):
            if not os.fork():
                for use in engine.stats, results.__next__, lambda: engine.submit(x):
                    try:
                        use()
                        sys.exit(1)
                    except evo.EngineClosedError:
                        pass
                sys.exit(int(evo.Engine(model).submit(x).result().outputs["y"][0]))
            print(os.waitstatus_to_exitcode(os.wait()[1]), end="", flush=True)
    """)
    assert printed == "2" * 10


@posix
def test_a_forked_child_gets_the_hosts_thread_pools_back(double):
    printed = python(f"""
        import os, warnings, cv2, numpy, threadpoolctl, evo
        warnings.simplefilter("ignore")
        def pools():
            return cv2.getNumThreads(), [x["num_threads"] for x in threadpoolctl.threadpool_info()]
        cv2.setNumThreads(3)
        before = pools()
        with evo.Engine({str(double)!r}):
            if not os.fork():
                inherited = pools()
                evo.Engine({str(double)!r}).close()
                print(inherited == pools() == before, flush=True)
                os._exit(0)
            os.wait()
            print(cv2.getNumThreads())
    """)
    assert printed == "True\n1\n"


def test_nothing_reaches_for_the_network(colours, tmp_path):
    clip = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 3)
    printed = python(f"""
        import importlib.util, os, sys
        for name in "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT":
            del os.environ[name]
        def guard(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork"):
                print(event, flush=True)
                raise RuntimeError(event)
        sys.addaudithook(guard)
        import evo
        for backend in filter(importlib.util.find_spec, ["onnxruntime", "openvino"]):
            recipe = evo.Preprocess()
            with evo.Engine({str(colours)!r}, preprocess=recipe, backend=backend) as engine:
                assert len(list(engine.map(evo.open_source({str(clip)!r})))) == 3
    """)
    assert printed == ""
