import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from evo.frames import antialias

PILLOW = {
    "linear-antialias": Image.Resampling.BILINEAR,
    "cubic-antialias": Image.Resampling.BICUBIC,
}
SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(SIZES, SIZES, st.sampled_from([(), (3,)]), st.sampled_from([*PILLOW]), st.floats(0, 0.99))
def test_any_part_at_any_size_is_pillows(before, after, channels, name, skipped):
    noise = np.random.default_rng(0).integers(0, 256, (*before[::-1], *channels), np.uint8)
    left, top = (int(side * skipped) for side in after)
    # In two steps, since Pillow goes down first where the scales differ, and noise shows that.
    across = Image.fromarray(noise).resize((after[0], before[1]), PILLOW[name])
    expected = np.asarray(across.resize(after, PILLOW[name]))[top:, left:]
    found = antialias.resize(noise, after, range(left, after[0]), range(top, after[1]), name)
    assert found.shape == expected.shape
    assert abs(found.astype(int) - expected).max() <= 2
