import numpy as np
import pytest

from evo.models.model import open_model
from tests import nets


def test_memory_is_bounded_over_many_input_sizes(openvino, tmp_path):
    psutil = pytest.importorskip("psutil")
    layers = " ".join(f"t{n + 1} = Conv<pads=[1,1,1,1]>(t{n}, w{n})" for n in range(6))
    weights = {f"w{n}": nets.noise(8 * n + 16, 8 * n + 8, 3, 3) for n in range(6)}
    text = f"g (float[1,8,h,w] t0) => (float[1,56,h,w] t6) {{ {layers} }}"
    model = open_model(nets.save(tmp_path / "m.onnx", text, **weights))
    runner, resident = openvino("CPU").load(model, "FP32"), []
    for height in range(24, 4, -1):  # the largest first, so that no buffer has to grow
        for width in range(24, 4, -1):
            runner.call({"t0": np.zeros((1, 8, height, width), np.float32)}, 1, 30).run()
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[9] < 20 * 2**20
