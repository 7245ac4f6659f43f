import pytest

from evo.compiler import algorithms
from evo.compiler.operations import NarrowConvolution
from evo.compiler.runtime import helpers


@pytest.fixture(autouse=True)
def dismiss_helpers(no_thread_is_left):
    """As closing the last engine does."""
    yield
    helpers.dismiss_idle()


@pytest.fixture
def always_narrow(monkeypatch):
    """Use a narrow type wherever that is allowed, however small the layer."""
    monkeypatch.setattr(algorithms, "_cost", lambda x, _: not isinstance(x, NarrowConvolution))
