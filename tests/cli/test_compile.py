"""`evo compile` fails if the cache was not filled, so that an image's build stops."""

import pytest
from typer.testing import CliRunner

import evo
from evo.backends import isolation
from evo.cli import app
from tests import nets


@pytest.mark.parametrize(
    ("shape", "flags"),
    [("1,3,7,9", ""), ("1,3,h,w", "--size 9x7"), ("1,3,h,w", "--shape 1x3x7x9")],
)
def test_a_failure_of_the_compiler_is_an_error(shape, flags, tmp_path, monkeypatch):
    def fail(*_):
        raise evo.DeviceError("Its process was killed.")

    monkeypatch.setattr(isolation, "run_isolated", fail)
    graph = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Softplus(x) }}"
    words = ["compile", str(nets.save(tmp_path / "m.onnx", graph)), "--backend", "native"]
    with pytest.raises(evo.DeviceError, match=r"Nothing is compiled\. Its process was killed"):
        CliRunner().invoke(app, [*words, *flags.split()], catch_exceptions=False)
