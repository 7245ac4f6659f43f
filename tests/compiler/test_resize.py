import itertools

import numpy as np
import pytest

from tests import nets
from tests.compiler.harness import compiled, reference, run_guarded


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_a_near_tie_goes_to_the_same_neighbour_as_in_onnxruntime(tmp_path, rounding):
    x = np.arange(19 * 14, dtype="f").reshape(19, 14)
    coordinates = "half_pixel", "asymmetric", "half_pixel_symmetric"
    for kind, target in itertools.product(coordinates, ("scales", ", sizes")):
        text = f"""g (float[19,14] x) => (float[h,w] y) {{ y = Resize<nearest_mode="{rounding}",
            coordinate_transformation_mode="{kind}">(x, , {target}) }}"""
        model = nets.parse(text, 19, 9, scales=nets.floats(1.3, 0.75), sizes=np.array([25, 4]))
        found = run_guarded(compiled(model, tmp_path), {"x": x})
        np.testing.assert_array_equal(found["y"], reference(model, {"x": x})["y"])
