import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evo
from evo import cache
from tests import nets
from tests.programs import python


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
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
    assert list(root.rglob("file")) == []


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
