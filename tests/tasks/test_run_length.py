import numpy as np
import pytest
from pycocotools import mask as coco

from evo.tasks.run_length import encode_mask


def by_pycocotools(crop, origin, size):
    whole = np.zeros(size[::-1], np.uint8, order="F")
    x, y = origin
    whole[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
    encoded = coco.encode(whole)
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
@pytest.mark.parametrize(
    ("shape", "origin", "size"),
    [
        ((40, 30), (0, 0), (30, 40)),
        ((40, 5), (7, 0), (30, 40)),
        ((9, 5), (25, 31), (30, 40)),
        ((9, 5), (0, 0), (30, 40)),
        ((1, 1), (0, 0), (1, 1)),
        ((0, 4), (3, 3), (30, 40)),
        ((4, 0), (3, 3), (30, 40)),
        ((50, 60), (1800, 900), (1920, 1080)),
    ],
)
def test_a_crop_is_encoded_as_pycocotools_encodes_the_whole_mask(shape, origin, size, density):
    crop = np.random.default_rng(0).random(shape) < density
    assert encode_mask(crop, origin, size) == by_pycocotools(crop, origin, size)
