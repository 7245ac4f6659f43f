import errno
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evo
from evo import cache
from evo.backends.onnxruntime import optimiser
from evo.cache.report import clear_cache
from tests import nets
from tests.programs import python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "cache"


def write(text):
    return lambda folder: (folder / "file").write_text(text)


def test_an_entry_is_built_once_and_again_only_if_damaged():
    file = cache.entry("tiny", "key", write("first")) / "file"
    assert (cache.entry("tiny", "key", write("second")) / "file").read_text() == "first"
    file.write_text("fIrst")
    assert (cache.entry("tiny", "key", write("third")) / "file").read_text() == "third"


def test_a_failed_write_leaves_nothing_behind(root):
    def fill_the_disk(folder):
        write("half")(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(evo.ModelError, match=r"No space left.*EVO_CACHE_DIR"):
        cache.entry("tiny", "key", fill_the_disk)
    assert list(root.parent.rglob("file")) == []


def test_processes_that_race_build_an_entry_once(tmp_path):
    code = f"""
        import time
        from evo import cache
        def build(folder):
            print("built", file=open({str(tmp_path / "log")!r}, "a"), flush=True)
            time.sleep(0.5)
            (folder / "file").write_text("whole")
        print((cache.entry("tiny", "key", build) / "file").read_text())
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(python, [code] * 3)) == ["whole\n"] * 3
    assert (tmp_path / "log").read_text() == "built\n"


def test_an_unwritable_cache_is_only_a_warning(root, tmp_path):
    root.write_text("a file in the folder's place")
    with pytest.warns(evo.EvoWarning, match="Cannot write to the cache"):
        assert (cache.entry("tiny", "key", write("still")) / "file").read_text() == "still"


@pytest.mark.parametrize(
    "entry", [cache.entry, pytest.param(cache.private_entry, marks=posix_only)]
)
def test_on_a_full_disk_an_entry_goes_to_the_stand_in_and_is_cleared_there(root, entry):
    def build(folder):
        if folder.is_relative_to(root):
            raise OSError(errno.ENOSPC, "No space left on device")
        write("whole")(folder)

    key = cache.key_of()
    assert not cache.has("native", key)
    with pytest.warns(evo.EvoWarning, match="No space left"):
        file = entry("native", key, build, cache.Lease()) / "file"
    assert (entry("native", key, None, cache.Lease()), file.read_text()) == (file.parent, "whole")
    assert cache.has("native", key)
    clear_cache()
    assert not file.exists()


@posix_only
def test_processes_that_never_clean_up_share_one_stand_in(root, tmp_path):
    root.write_text("a file in the folder's place")
    code = """
        import os
        from evo import cache
        cache.entry("tiny", "key", lambda to: print((to / "file").write_text("x"), flush=True))
        os._exit(0)
    """
    assert [python(code), python(code)] == ["1\n", ""]
    assert len(list(tmp_path.glob("evo-*"))) == 1


@posix_only
def test_a_stand_in_that_others_can_write_to_is_not_read(root, tmp_path):
    root.write_text("a file in the folder's place")
    with pytest.warns(evo.EvoWarning, match="Cannot write to the cache"):
        cache.entry("tiny", "key", write("theirs"))
    next(tmp_path.glob("evo-*")).chmod(0o777)
    with pytest.warns(evo.EvoWarning, match="not yours alone"):
        assert (cache.entry("tiny", "key", write("ours")) / "file").read_text() == "ours"


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_record_is_replaced_and_cleared(root, is_writable):
    root.mkdir()
    if not is_writable:
        (root / "v1").touch()
    key = cache.key_of()
    assert cache.read_record(key) is None
    for text in "first", "deuxième":
        cache.write_record(key, text)
        assert cache.read_record(key) == text
    assert clear_cache().freed == len(text.encode())
    assert cache.read_record(key) is None


@posix_only
def test_a_child_forked_during_a_build_does_not_keep_its_lock():
    printed = python("""
        import os, signal, threading, time
        from evo import cache
        building = threading.Event()
        def hang(folder):
            building.set()
            time.sleep(60)
        threading.Thread(target=cache.entry, args=["tiny", "key", hang], daemon=True).start()
        building.wait()
        if os.fork():
            os._exit(0)
        signal.alarm(10)
        cache.entry("tiny", "key", lambda folder: (folder / "file").touch())
        print("built")
    """)
    assert printed == "built\n"


@pytest.mark.parametrize("devices", ["FP32:CPU", "FP16:MYRIAD"])
@pytest.mark.parametrize("message", ["std::bad_alloc", "pthread_create failed, error code: 11"])
def test_a_lack_of_resources_while_optimising_is_not_cached(tmp_path, devices, message):
    def fail(*arguments):
        raise RuntimeError(message)

    model = nets.double(tmp_path / "m.onnx")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(evo.DeviceError, match=message):
        patch.setattr(optimiser, "cpu_session", fail)
        evo.Engine(model, devices, backend="onnxruntime")
    with evo.Engine(model, devices, backend="onnxruntime") as engine:
        assert "The error was" not in str(engine.plan)


def test_clearing_the_cache_does_not_harm_an_open_engine(root, tmp_path, four_cores):
    model, runtime, x = nets.convnet(tmp_path / "m.onnx"), evo.Runtime(), nets.noise(1, 3, 32, 32)
    with evo.Engine(model, runtime=runtime) as engine:
        before = engine.infer(x).outputs["y"]
        shutil.rmtree(root)
        with evo.Engine(model, run_mode="latency:cpu_threads(2)", runtime=runtime):
            np.testing.assert_allclose(engine.infer(x).outputs["y"], before, rtol=1e-5)


@pytest.mark.parametrize("place", [0, 2**24 - 1, 2**24, 2**25 + 4])
def test_a_checksum_covers_every_part_of_a_large_file(tmp_path, place):
    (path := tmp_path / "large").write_bytes(bytes(2**25 + 5))
    before = cache.checksum(path)
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"x")
    assert cache.checksum(path) != before


def test_a_large_file_is_checked_after_the_main_thread_has_returned(tmp_path):
    (path := tmp_path / "large").write_bytes(bytes(2**25))
    printed = python(f"""
        import pathlib, threading
        from evo.cache import checksum
        def late():
            threading.main_thread().join()
            print(checksum(pathlib.Path({str(path)!r})))
        threading.Thread(target=late).start()
    """)
    assert printed == f"{cache.checksum(path)}\n"


def test_a_type_that_numpy_lacks_is_read_back_from_the_cache(tmp_path):
    path = nets.save(
        tmp_path / "m.onnx", "g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"
    )
    program = f"from evo.models.lookup import find_model; print(*find_model({str(path)!r}).inputs)"
    assert [python(program), python(program)] == ["x bfloat16(2)\n"] * 2
