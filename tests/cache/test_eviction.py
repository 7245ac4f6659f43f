"""The cache's size limit, and `evo cache`."""

import gc
import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evo
from evo import cache
from evo.cache import eviction, inventory
from evo.cache.report import clear_cache, describe_cache
from evo.models.model import open_model
from tests import nets
from tests.programs import evo_command, python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache, with room for three of the entries that `use` makes."""
    monkeypatch.setenv("EVO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("EVO_CACHE_LIMIT", "35kB")
    return tmp_path / "cache"


def use(name, kind="optimised", lease=None):
    def build(folder):
        (folder / name).write_bytes(bytes(10_000))

    return cache.entry(kind, cache.key_of(name), build, lease or cache.Lease())


def fill(root, names):
    """Add entries that were last used in this order, long ago."""
    for second, name in enumerate(names, 1):
        os.utime(use(name), (second, second))


def kept(root):
    return "".join(sorted(path.name for path in root.glob("v1/*/*/?")))


def start(code):
    """Start a program, and return when it has printed a line."""
    command = [sys.executable, "-uc", textwrap.dedent(code)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("", 10**10),
        ("0", 0),
        ("1234", 1234),
        ("500MB", 500 * 10**6),
        (" 2.5 gb\n", 25 * 10**8),
        ("20G", 20 * 10**9),
        ("8GiB", 8 * 2**30),
        ("512Mi", 2**29),
        (".5TB", 5 * 10**11),
        ("None", None),
    ],
)
def test_a_limit_is_read_as_people_type_it(monkeypatch, text, size):
    monkeypatch.setenv("EVO_CACHE_LIMIT", text)
    assert eviction.size_limit() == size


@pytest.mark.parametrize("text", ["big", "-1", "1,5GB", "10 XB", "GB", "nan", "9" * 5000])
def test_a_limit_that_is_no_size_is_refused_even_if_nothing_is_built(monkeypatch, text):
    use("a")
    monkeypatch.setenv("EVO_CACHE_LIMIT", text)
    with pytest.raises(evo.ConfigError, match=r"EVO_CACHE_LIMIT is .* such as 500MB"):
        use("a")


def test_the_least_recently_used_entry_goes_with_its_lock_file(root):
    fill(root, "abc")
    use("a")
    use("d")
    assert kept(root) == "acd"
    assert list(root.rglob(f"{cache.key_of('b')}*")) == []


def test_downloads_go_last(root, monkeypatch):
    os.utime(use("h", "hub"), (0, 0))
    fill(root, "abc")
    assert kept(root) == "bch"
    monkeypatch.setenv("EVO_CACHE_LIMIT", "0")
    use("d")
    assert kept(root) == "d"


def test_an_entry_stays_until_its_last_lease_is_gone(root):
    first, second = cache.Lease(), cache.Lease()
    use("a", lease=first)
    use("a", lease=second)
    del first
    assert clear_cache().kinds[0].open == 1
    del second
    assert (clear_cache().size, kept(root)) == (0, "")


def test_a_model_keeps_open_the_entry_that_holds_its_file():
    lease = cache.Lease()
    folder = cache.entry("hub", cache.key_of(), lambda new: nets.double(new / "m.onnx"), lease)
    model = open_model(folder / "m.onnx")
    del lease
    clear_cache()
    assert model.path.exists()


def test_another_process_keeps_its_entry_and_its_build_until_it_is_killed(root):
    use("a")
    code = """
        from evo import cache
        cache.entry("optimised", cache.key_of("a"), None)
        def build(folder):
            (folder / "b").write_text("half")
            with cache.scratch_folder() as scratch:
                (scratch / "s").write_text("temporary")
                input("building\\n")
        cache.entry("optimised", cache.key_of("b"), build)
    """
    with start(code) as process:
        assert sum(kind.open for kind in clear_cache().kinds) == 3
        assert kept(root) == "abs"
        process.kill()
    use("c")
    assert kept(root) == "ac"  # what was unfinished goes although there is room
    assert clear_cache().size == 0


@posix_only
def test_a_forked_child_keeps_an_entry_that_its_parent_has_dropped(root):
    use("a")
    code = """
        import os
        from evo import cache
        lease = cache.Lease()
        cache.entry("optimised", cache.key_of("a"), None, lease)
        if child := os.fork():
            del lease
            print("dropped")
            os.waitpid(child, 0)
        else:
            os.read(0, 1)
    """
    with start(code):
        clear_cache()
        assert kept(root) == "a"
    clear_cache()
    assert kept(root) == ""


def test_processes_that_evict_each_other_always_read_whole_entries(monkeypatch):
    monkeypatch.setenv("EVO_CACHE_LIMIT", "0")
    code = """
        from evo import cache
        for turn in range(200):
            name, lease = str(turn % 3), cache.Lease()
            build = lambda folder: (folder / "file").write_text(name)
            folder = cache.entry("tiny", cache.key_of(name), build, lease)
            assert all((folder / "file").read_text() == name for _ in range(20))
        print("done")
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(python, [code] * 3)) == ["done\n"] * 3


@posix_only
def test_clearing_leaves_what_is_not_evos(root, tmp_path):
    use("a")
    key = cache.key_of("mine")
    names = "notes", "v1/notes", "v1/optimised/mine/file", f"v1/mine/{key}/file", f"v1/hub/{key}"
    files = [*(root / name for name in names), tmp_path / "outside/file"]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    (root / "v1/optimised" / key).symlink_to(tmp_path / "outside")
    (use("b") / "link").symlink_to(tmp_path / "outside")
    assert clear_cache().size == 0
    assert kept(root) == ""
    assert [file.read_text() for file in files] == ["mine"] * len(files)


def test_an_entry_that_cannot_be_removed_stops_no_model_but_fails_clearing(root, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(inventory, "excluding_readers", refuse)
    fill(root, "abcd")
    assert kept(root) == "abcd"
    with pytest.raises(evo.ConfigError, match=r"cannot remove 4 entries.*Permission denied"):
        clear_cache()


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_an_engine_keeps_its_entries_only_while_it_exists(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("EVO_CACHE_LIMIT", "0")
    model, x = nets.convnet(tmp_path / "m.onnx"), nets.noise(1, 3, 32, 32)
    with evo.Engine(model, backend=backend, runtime=evo.Runtime()) as engine:
        before = engine.infer(x).outputs["y"]
        assert clear_cache().size > 0
        np.testing.assert_array_equal(engine.infer(x).outputs["y"], before)
    del engine
    gc.collect()
    assert clear_cache().kinds == ()


def test_the_command_shows_and_clears_the_cache(root):
    assert describe_cache().size == 0
    assert not root.exists()
    lease = cache.Lease()
    use("a", lease=lease)
    use("b")
    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    assert json.loads(evo_command("cache", "--json").stdout) == {
        "path": str(root),
        "size": size,
        "limit": 35_000,
        "kinds": [{"name": "optimised", "entries": 2, "size": size, "open": 1}],
        "freed": None,
    }
    assert evo_command("cache", "--clear").stdout.startswith(
        "Freed 10.0 kB. What is open was kept."
    )
    assert kept(root) == "a"
