"""Closing, dropping, exiting, and what the host program is left with."""

import ctypes.util
import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest
import threadpoolctl

import evo
from tests.fakes import HANG, submit, until
from tests.nets import floats
from tests.programs import python


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("evo-")]


def test_close_drains_then_refuses_and_ends_the_threads(double):
    with evo.Engine(double, run_mode="throughput", max_pending=2) as engine:
        futures = submit(engine, *range(100))
        unread = engine.map(floats(n) for n in range(100))
        next(unread)
    assert [future.result(0).outputs["y"] for future in futures] == list(range(0, 200, 2))
    assert our_threads() == []
    for call in engine.infer, engine.submit, engine.map, lambda _: list(unread):
        with pytest.raises(evo.EngineClosedError):
            call([floats(1)])
    engine.close()


def test_close_can_cancel_what_has_not_started(rig):
    engine = rig.engine()
    running, queued = submit(engine, 1, 2)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(engine.close, cancel=True)
        until(queued.cancelled)
        assert not closing.done()
        rig.cpu.flow()
    assert running.result(0).outputs["y"] == 2


def test_close_gives_up_on_a_hung_device_after_its_timeout(rig):
    engine = rig.engine("FP32:GPU")
    running, queued = submit(engine, 1, 2)
    engine.close(timeout=0.01)
    assert isinstance(running.exception(HANG), evo.EngineClosedError)
    assert queued.cancelled()
    assert (engine.stats().cancelled, engine.stats().pending) == (2, 0)


@pytest.mark.parametrize("call", ["infer", "submit"])
def test_postprocess_may_close_its_own_engine(double, call):
    engine = evo.Engine(double, postprocess=lambda *_: engine.close() or "closed")
    outcome = getattr(engine, call)(floats(1))
    assert (outcome if call == "infer" else outcome.result(HANG)).value == "closed"


def test_a_dropped_engine_finishes_its_frames_and_gives_back_its_budget(double, four_cores):
    runtime = evo.Runtime()
    future = evo.Engine(double, run_mode="latency:cpu_threads(1)", runtime=runtime).submit(
        floats(1)
    )
    gc.collect()
    assert future.result(HANG).outputs["y"] == 2
    until(lambda: runtime.cpu_threads == 4)


def test_the_hosts_thread_pools_come_back_with_the_last_engine(double):
    def pools():
        return cv2.getNumThreads(), {
            pool["num_threads"] for pool in threadpoolctl.threadpool_info()
        }

    cv2.setNumThreads(3)
    with threadpoolctl.threadpool_limits(2):
        before = pools()
        with evo.Engine(double):
            evo.Engine(double, runtime=evo.Runtime()).close()
            assert pools() == (1, {1})
        assert pools() == before


def test_blas_comes_back_though_another_thread_closes_the_engine(double):
    printed = python(f"""
        import threading, numpy, cv2, threadpoolctl, evo
        def pools():
            return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        before, engine = pools(), evo.Engine({str(double)!r})
        (closer := threading.Thread(target=engine.close)).start(), closer.join()
        print(pools() == before)
    """)
    assert printed == "True\n"


def test_eight_instances_share_their_weights(built_in):
    output = python(f"""
        import numpy as np, psutil, evo
        def opened():
            engine = evo.Engine({built_in("resnet18")!r}, run_mode="throughput:cpu_threads(1)")
            engine.infer(np.zeros((1, 3, 224, 224), np.float32))
            return engine
        engines = [opened()]
        before = psutil.Process().memory_info().rss
        engines += [opened() for _ in range(7)]
        print(psutil.Process().memory_info().rss - before)
    """)
    assert int(output) < 25e6


@pytest.mark.slow
def test_exit_without_close_is_clean_even_with_a_hung_device(double, tmp_path):
    profile = tmp_path / "hung.toml"
    profile.write_text(
        'name = "HUNG"\nformats = ["FP32"]\nclock_mhz = 1\nmacs_per_cycle = {default = 1}\n'
        "faults = {hang_after = 0}"
    )
    assert (
        python(f"""
        import numpy as np, evo
        runtime = evo.Runtime(profiles=[{str(profile)!r}])
        engine = evo.Engine({str(double)!r}, "FP32:HUNG,CPU", device_timeout=1000, runtime=runtime)
        for _ in range(50):
            engine.submit(np.zeros(10**6, np.float32))
    """)
        == ""
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_open_its_own_engine(double):
    output = python(f"""
        import os, sys, numpy as np, evo
        x = np.ones(1, np.float32)
        inherited = evo.Engine({str(double)!r})
        inherited.submit(x).result()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        try:
            inherited.infer(x)
        except evo.EngineClosedError as error:
            print(error)
        print(evo.Engine({str(double)!r}).submit(x).result().outputs["y"])
    """)
    assert output.endswith("Open a new engine in the child.\n[2.]\n")


def test_parsing_loads_no_runtime_and_starts_no_thread():
    output = python("""
        import os, sys, threading
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        import evo
        evo.parse_devices("FP32:CPU")
        print({"numpy", "onnxruntime"} & sys.modules.keys(), threading.active_count())
        print(os.environ["ORT_DISABLE_TELEMETRY"])
    """)
    assert output == "set() 1\n1\n"


def test_every_public_name_resolves_and_every_error_pickles():
    public = [getattr(evo, name) for name in evo.__all__]
    errors = [each for each in public if each.__name__.endswith("Error")]
    assert len(errors) == 8
    for kind in errors:
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), str(copy), isinstance(copy, evo.EvoError)) == (kind, "why", True)


def test_an_interrupt_while_starting_anothers_frame_does_not_lose_it(rig, monkeypatch):
    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def finish_with_another_waiting():
        call = rig.cpu.next()
        [future] = submit(other, 2)
        monkeypatch.setattr(rig.cpu, "call", interrupt_once)
        rig.cpu.automatic = True
        call.finish()
        return future.result(HANG)

    mine, other = rig.engine(), rig.engine()
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(finish_with_another_waiting)
        with pytest.raises(KeyboardInterrupt):
            mine.infer(floats(1))
    assert (theirs.result().outputs["y"], mine.stats().pending) == (4, 0)


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
def test_openmp_is_limited_on_workers_and_restored_on_the_hosts_thread(double):
    def threads(*_):
        until(
            lambda: engine._core.admission.closed
        )  # so that a worker is the one to end the engine
        return openmp.omp_get_max_threads()

    openmp = ctypes.CDLL(ctypes.util.find_library("gomp"))
    openmp.omp_set_num_threads(5)
    with evo.Engine(double, postprocess=threads) as engine:
        [future] = submit(engine, 1)
    assert (future.result().value, openmp.omp_get_max_threads()) == (1, 5)
