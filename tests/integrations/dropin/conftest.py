import pytest

from evo.backends import isolation
from evo.backends.selection import auto
from evo.backends.selection.auto_timing import Selection
from evo.backends.sizes import table
from evo.compiler.runtime import helpers
from evo.integrations.dropin import usage
from tests import nets


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return nets.detector(tmp_path_factory.mktemp("dropin") / "free.onnx", shape="n,3,h,w")


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    monkeypatch.setattr(usage, "_by_model", {})
    yield
    helpers.dismiss_idle()


@pytest.fixture
def compiling_here(monkeypatch):
    """Compile in this process, which is quicker, and keep the code whatever its speed."""

    def run_here(title, function, *arguments):
        return function(*arguments, lambda share: None)

    def select(model, format, is_timed):
        return auto._cached(model, format, lambda: Selection("native", speedup=2.0))

    monkeypatch.setattr(isolation, "run_isolated", run_here)
    monkeypatch.setattr(auto, "select_for_size", select)
    monkeypatch.setattr(table.CompiledSizes, "_is_due", lambda *_: False)
