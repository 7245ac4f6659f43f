"""Pending work is bounded in bytes as well as in frames."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import evo
from tests.fakes import HANG, until

LIMIT = 40_000


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr("evo.scheduling.window.MAX_PENDING_BYTES", LIMIT)


async def gathered(engine, xs):
    return await asyncio.gather(*map(engine.infer_async, xs))


CALLS = {
    "submit": lambda engine, xs: [future.result() for future in list(map(engine.submit, xs))],
    "map of a list": lambda engine, xs: list(engine.map(xs)),
    "map of an iterator": lambda engine, xs: list(engine.map(iter(xs))),
    "asyncio": lambda engine, xs: asyncio.run(gathered(engine, xs)),
}


def most_pending(engine, call, xs, expected, release):
    """Hold the frames until `expected` are pending, and then see whether any more get in."""
    with ThreadPoolExecutor() as pool:
        results = pool.submit(CALLS[call], engine, xs)
        try:
            until(lambda: engine.stats().pending >= expected)
            with pytest.raises(TimeoutError):
                results.result(0.05)
            pending = engine.stats().pending
        finally:
            release()
        assert len(results.result(HANG)) == len(xs)
    return pending


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("size", "expected"), [(100, 16), (LIMIT // 5, 5), (LIMIT * 2, 2)])
def test_large_tensors_are_held_to_fewer_but_still_fill_the_streams(rig, call, size, expected):
    xs = [np.ones(size // 4, np.float32)] * 20
    assert most_pending(rig.engine(), call, xs, expected, rig.cpu.flow) == expected


@pytest.mark.parametrize("call", CALLS)
def test_files_count_at_their_decoded_size(colours, tmp_path, call):
    Image.new("RGB", (100, 100)).save(path := tmp_path / "large.png")
    gate = threading.Event()
    settings = {"preprocess": evo.Preprocess(), "postprocess": lambda *_: gate.wait(HANG)}
    with evo.Engine(colours, **settings) as engine:
        assert most_pending(engine, call, [path] * 20, 2, gate.set) <= 4


def test_the_wait_for_a_decoder_is_part_of_queued(colours, four_cores, tmp_path):
    class Stalled:
        def __fspath__(self):
            gate.wait(HANG)
            return str(path)

    Image.new("RGB", (8, 8)).save(path := tmp_path / "small.png")
    gate = threading.Event()
    with evo.Engine(colours, preprocess=evo.Preprocess(), runtime=evo.Runtime()) as engine:
        engine.submit(path).result(HANG)  # so that the size of a frame is known
        for _ in range(8):  # one for each decoder
            engine.submit(Stalled())
        last = engine.submit(path)
        with pytest.raises(TimeoutError):
            last.result(0.05)
        gate.set()
    assert last.result().timing.queued >= 0.05


@pytest.mark.parametrize("call", CALLS)
def test_large_files_after_small_ones_are_decoded_only_as_there_is_room(colours, tmp_path, call):
    Image.new("RGB", (4, 4)).save(small := tmp_path / "small.png")
    Image.new("RGB", (100, 100)).save(large := tmp_path / "large.png")
    gate, decoded = threading.Event(), []

    def hold_large(outputs, context):
        if context.frame.width == 100:
            decoded.append(context.frame)
            gate.wait(HANG)

    with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=hold_large) as engine:
        with ThreadPoolExecutor() as pool:
            results = pool.submit(CALLS[call], engine, [small] * 30 + [large] * 12)
            until(lambda: len(decoded) >= 2)
            with pytest.raises(TimeoutError):
                results.result(0.2)
            held = len(decoded)
            gate.set()
        assert (held, len(results.result(HANG)), len(decoded)) == (2, 42, 12)


def test_closing_does_not_wait_for_a_maps_consumer_to_make_room(colours, tmp_path):
    Image.new("RGB", (4, 4)).save(small := tmp_path / "small.png")
    Image.new("RGB", (100, 100)).save(large := tmp_path / "large.png")
    with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=lambda *_: 1) as engine:
        results = engine.map([small] * 20 + [large] * 12)
        assert [next(results).index for _ in range(19)] == list(range(19))
    assert (engine.stats().pending, engine.stats().cancelled) == (0, 0)
