"""Steering and watching an evo.InferenceSession."""

import numpy as np
import onnxruntime as ort

import evo


def accelerator_of(session):
    return session._InferenceSession__accelerator


def usage_of(session):
    return session._InferenceSession__usage


def compile_for(session, feed):
    sizes = accelerator_of(session).sizes
    sizes.compile(sizes.size_of(feed), stops_at_rows=True)
    return session


def compiled(model, feed, *arguments):
    return compile_for(evo.InferenceSession(model, *arguments), feed)


def runs_compiled(session, feed, model, *arguments):
    """Checks a call against onnxruntime on `model`, and returns whether compiled code ran it."""
    before = usage_of(session).compiled.count
    found = session.run(None, feed)
    assert_same(found, ort.InferenceSession(model, *arguments).run(None, feed))
    return usage_of(session).compiled.count > before


def assert_same(found, expected, tolerance=1e-4):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for mine, theirs in zip(found, expected, strict=True):
            assert_same(mine, theirs, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(found, expected, 0, tolerance * largest, strict=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert found == expected


def outcome(function, *arguments):
    """Returns what a call returns, or else the type and the text of what it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)
