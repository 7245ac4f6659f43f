import json

import numpy as np
import pytest

import evo
from tests.nets import floats


def test_logits_become_ranked_probabilities():
    ranked = evo.Classify(2, ["a", "b", "c"])({"y": np.log(floats([1, 6, 3]))})
    assert json.loads(json.dumps(ranked)) == [
        [1, "b", pytest.approx(0.6)],
        [2, "c", pytest.approx(0.3)],
    ]


def test_probabilities_are_not_squashed_again():
    assert evo.Classify()({"y": floats(0.25, 0.75)}) == [(1, "1", 0.75), (0, "0", 0.25)]


@pytest.mark.parametrize(
    ("scores", "message"), [(floats(1, np.nan), "NaN"), (floats([1, 2], [3, 4]), "one row")]
)
def test_scores_that_rank_nothing_are_an_error(scores, message):
    with pytest.raises(evo.FrameError, match=message):
        evo.Classify()({"y": scores})


def test_labels_come_from_a_file_or_the_model_and_must_fit_it(colours, tmp_path):
    (tmp_path / "labels.txt").write_bytes("\ufeffrouge\r\nvert\r\nbleué\r\n\r\n".encode())
    blue = evo.Frame(np.full((4, 4, 3), (255, 0, 0), np.uint8), "bgr")
    for labels, expected in (None, "blue"), (tmp_path / "labels.txt", "bleué"):
        task = evo.Classify(labels=labels)
        with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=task) as engine:
            assert engine.infer(blue).value[0].label == expected
    with pytest.raises(evo.ConfigError, match="2 labels for the model's 3 classes"):
        evo.Engine(colours, postprocess=evo.Classify(labels=["a", "b"]))
