import io
import pickle

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data as photos

import evo
from evo._util.tensors import TensorSpec
from evo.frames.images import decode_image
from evo.frames.preprocessor import Preprocessor
from evo.frames.reduced import ReducedFrame
from tests import nets

SMOOTH = evo.Preprocess(interpolation="linear-antialias", scale=1)


def jpeg(size, orientation=None, mode="RGB", **options):
    image = Image.fromarray(photos.astronaut()).resize(size).convert(mode)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    image.save(buffer := io.BytesIO(), "JPEG", quality=92, **options)
    return buffer.getvalue()


def preprocessor(side=32, **fields):
    spec = TensorSpec("x", (1, 3, side, side), np.dtype("float32"))
    return Preprocessor(SMOOTH | evo.Preprocess(**fields), [spec])


def assert_holds(data, prepare, factor):
    reduced, full = decode_image(data, max_reduction=prepare.max_reduction), decode_image(data)
    assert (reduced.factor, reduced.width, reduced.height) == (factor, full.width, full.height)
    (tensor, placement), (expected, expected_placement) = prepare(reduced), prepare(full)
    assert placement == expected_placement
    assert abs(tensor - expected).mean() < 1.5
    assert "planes" not in vars(reduced)
    assert np.array_equal(reduced.to_array("rgb"), full.to_array("rgb"))


@pytest.mark.parametrize("orientation", [None, *range(10)])
@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center-crop"])
def test_any_orientation_of_a_size_that_does_not_divide(orientation, fit):
    assert_holds(jpeg((641, 513), orientation), preprocessor(fit=fit), 8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_edge_stays_where_it_is(orientation):
    pixels = np.zeros((513, 641), np.uint8)
    pixels[100:300, 150:400] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=100, exif=exif)
    prepare, centres = preprocessor(), []
    for max_reduction in None, prepare.max_reduction:
        plane = prepare(decode_image(buffer.getvalue(), max_reduction=max_reduction))[0][0, 0]
        centres.append([(plane * axis).sum() / plane.sum() for axis in np.indices(plane.shape)])
    assert centres[1] == pytest.approx(centres[0], abs=0.02)  # a third of a source pixel


@pytest.mark.parametrize(("side", "factor"), [(128, 2), (255, 2), (256, 4), (511, 4), (1100, 8)])
def test_twice_the_resized_size_is_kept(side, factor):
    assert_holds(jpeg((side + 50, side), subsampling=0), preprocessor(), factor)


@pytest.mark.parametrize("options", [{"mode": "L"}, {"mode": "CMYK"}, {"progressive": True}])
def test_other_kinds_of_jpeg(options):
    assert_holds(jpeg((700, 600), **options), preprocessor(), 8)


@pytest.mark.parametrize(
    ("size", "fields"),
    [
        ((600, 127), {}),
        ((6000, 300), {"fit": "center-crop"}),
        *[((600, 600), {"interpolation": name}) for name in ("nearest", "linear", "cubic", "area")],
    ],
)
def test_otherwise_the_full_size_is_decoded(size, fields):
    frame = decode_image(jpeg(size), max_reduction=preprocessor(**fields).max_reduction)
    assert not isinstance(frame, ReducedFrame)


def test_a_recipe_that_needs_more_pixels_gets_them():
    data = jpeg((640, 520))
    frame = decode_image(data, max_reduction=preprocessor().max_reduction)
    frame = pickle.loads(pickle.dumps(frame))
    for other in preprocessor(200), preprocessor(interpolation="linear"):
        assert np.array_equal(other(frame)[0], other(decode_image(data))[0])


@pytest.mark.parametrize("progressive", [False, True])
def test_damage_has_the_same_outcome_at_any_size(progressive):
    def outcome(data, max_reduction):
        try:
            frame = decode_image(data, max_reduction=max_reduction)
        except evo.FrameError as error:
            return str(error)
        return frame.width, frame.height, frame.to_array("rgb").shape

    data, random = jpeg((640, 520), 6, progressive=progressive), np.random.default_rng(0)
    files = [data[:length] for length in (30, 200, 700, len(data) // 2, -20, -2, -1)]
    for place in *random.integers(2, 700, 60), *random.integers(700, len(data), 20):
        files.append(data[:place] + random.choice([b"\xff\xc4", b"\x01\x02"]) + data[place + 2 :])
    max_reduction = preprocessor().max_reduction
    assert "truncated" in outcome(files[3], max_reduction)
    for file in files:
        assert outcome(file, max_reduction) == outcome(file, None)


def test_an_engine_decodes_the_full_size_only_for_code_that_reads_it(tmp_path, monkeypatch):
    data, model = jpeg((641, 513), 6), nets.colours(tmp_path / "m.onnx")
    (path := tmp_path / "a.jpg").write_bytes(data)
    full, decode, shapes = decode_image(data).to_array("rgb"), cv2.imdecode, []

    def recording(*arguments):
        shapes.append((pixels := decode(*arguments)).shape)
        return pixels

    monkeypatch.setattr(cv2, "imdecode", recording)
    settings = {"preprocess": SMOOTH, "backend": "onnxruntime"}
    with evo.Engine(model, postprocess=lambda _, context: context, **settings) as engine:
        contexts = [engine.infer(x).value for x in (path, data)]
    assert full.shape not in shapes
    for context in contexts:
        assert context.map_boxes([[0, 0, 4, 8]]).tolist() == [[0, 0, 256.5, 641]]
        assert np.array_equal(context.frame.crop((5, 5, 50, 50)).to_array("rgb"), full[5:50, 5:50])
