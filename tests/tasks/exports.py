"""Small models with the outputs of Ultralytics' segmentation, pose and OBB exports."""

import json

import numpy as np

import evo
from tests import nets
from tests.clips import flat
from tests.nets import floats

METADATA = {"names": "{0: 'cat', 1: 'dog'}", "imgsz": "[64, 64]"}
WIDE = evo.Frame(flat(0, 640, 320), "rgb")  # a tenth of its size in the input, 16 pixels down
BOXES = [(160, 80, 480, 240), (0, 0, 80, 80)]  # of the cat and the dog, in WIDE
ANCHORS = 84  # of a 64x64 input


def table(layout, cat, dog):
    """Return an output with a dog, a better cat and these extra values, among rows to drop."""
    junk = np.zeros(len(cat))
    if layout == "end to end":
        rows = [[0, 0, 9, 9, 0.1, 0, *junk], [0, 16, 8, 24, 0.7, 1, *dog]]
        return floats(*rows, [16, 24, 48, 40, 0.9, 0, *cat])[None]
    rows = [
        [33, 32, 32, 16, 0.8, 0, *junk],  # suppressed by the cat
        [4, 20, 8, 8, 0, 0.7, *dog],
        [32, 4, 8, 8, 0.95, 0, *junk],  # in the padding
        [32, 32, 32, 16, 0.9, 0, *cat],
    ]
    faint = [[10, 30, 4, 4, 0, 0.1, *junk]] * (ANCHORS - len(rows))
    return floats(*faint, *rows).T[None]


def save(path, outputs, metadata, is_dynamic=False):
    """Save a model of any input size that always gives `outputs`."""
    declared, nodes = [], []
    for index, output in enumerate(outputs):
        shape = [f"d{index}{axis}" for axis in range(output.ndim)] if is_dynamic else output.shape
        declared.append(f"float[{','.join(map(str, shape))}] y{index}")
        nodes.append(f"y{index} = Add(c{index}, zero)")
    text = f"""g (float[1,3,h,w] x) => ({", ".join(declared)}) {{
        low = ReduceMin<keepdims=0>(x)
        zero = Sub(low, low)
        {" ".join(nodes)} }}"""
    constants = {f"c{index}": output for index, output in enumerate(outputs)}
    return nets.save(path, text, metadata, **constants)


def prototypes():
    """Return two: one is positive in the input's left half, and the other everywhere."""
    planes = np.ones((1, 2, 16, 16), np.float32)
    planes[0, 0, :, 8:] = -1
    return planes


def segmenter(path, layout="classic", cat=(1, 0), is_dynamic=False):
    """The cat's mask is the left half of its box, and the dog's all of its box."""
    outputs = [table(layout, cat, (0, 1)), prototypes()]
    return save(path, outputs, METADATA | {"task": "segment"}, is_dynamic)


def poser(path, layout="classic", cat=((20, 30, 0.9), (40, 36, 0.2)), is_dynamic=False):
    """The dog's keypoints are all in the padding above the frame's corner."""
    shape = np.shape(cat)
    outputs = [table(layout, np.ravel(cat), np.zeros(shape).ravel())]
    metadata = METADATA | {"task": "pose", "kpt_shape": json.dumps(shape)}
    return save(path, outputs, metadata, is_dynamic)


def orienter(path, layout="classic", cat=0.0, is_dynamic=False):
    """The cat is turned by this angle, and the dog is upright."""
    output = table(layout, [cat], [0])
    if layout == "end to end":  # whose rows then begin with a centre and a size
        starts, ends = output[..., :2].copy(), output[..., 2:4].copy()
        output[..., :2], output[..., 2:4] = (starts + ends) / 2, ends - starts
    else:
        output[0, -1, -4] = cat  # the cat's double is turned with it
    return save(path, [output], METADATA | {"task": "obb"}, is_dynamic)


def infer(model, task, frame=WIDE):
    with evo.Engine(model, postprocess=task) as engine:
        return engine.infer(frame).value


def pair_with_references(data, model, task, backend):
    """Return Ultralytics' objects on 20 scenes, each with our record within 1.5 pixels, or None."""
    references = json.loads((data / "models" / f"{model}.json").read_text())
    pairs, found_count = [], 0
    with evo.Engine(data / "models" / f"{model}.onnx", postprocess=task, backend=backend) as engine:
        # All frames run before any mask is read, so a mask must outlast the engine's buffers.
        values = [engine.infer(data / "scenes" / name).value for name in references]
    for value, expected in zip(values, references.values(), strict=True):
        found_count += len(value)
        for wanted in expected:
            close = (
                found
                for found in value
                if found.class_id == wanted["class_id"]
                and np.allclose(found.box, wanted["box"], rtol=0, atol=1.5)
            )
            pairs.append((next(close, None), wanted))
    assert len(references) == 20 and found_count <= 1.05 * len(pairs)
    return pairs
