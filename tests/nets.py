"""Small real ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def parse(text, opset=17, ir=8, **weights):
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def save(path, text, metadata=None, **settings):
    model = parse(text, **settings)
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def floats(*values):
    return np.array(values, np.float32)


def noise(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def double(path):
    return save(path, "g (float[n] x) => (float[n] y) { y = Add(x, x) }")


def identity(path, shape, dtype="float"):
    kind = f"{dtype}[{','.join(map(str, shape))}]"
    return save(path, f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def colours(path):
    text = """g (float[1,3,8,8] image) => (float[1,3] scores) {
        mean = ReduceMean<axes=[2,3], keepdims=0>(image)
        scores = Mul(mean, gain) }"""
    return save(path, text, {"names": "{0: 'red', 1: 'green', 2: 'blue'}"}, gain=floats(5))


def convnet(path, size=32):
    text = f"""g (float[1,3,{size},{size}] x) => (float[1,10] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1)
        b = BatchNormalization(a, gamma, beta, beta, gamma)
        c = Relu(b)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        e = Conv<pads=[1,1,1,1]>(d, w2)
        f = Tanh(e)
        h = GlobalAveragePool(f)
        i = Flatten(h)
        y = Gemm(i, w3) }}"""
    return save(
        path,
        text,
        w1=noise(16, 3, 3, 3, scale=0.3),
        gamma=1 + abs(noise(16, seed=1)),
        beta=noise(16, seed=2),
        w2=noise(32, 16, 3, 3, seed=3, scale=0.05),
        w3=noise(32, 10, seed=4),
    )


def detector(path, size=48, tail="y = Identity(rows)", shape=None, **weights):
    """Large enough to be worth compiling, with Winograd, depthwise and pointwise layers."""
    text = f"""g (float[{shape or f"1,3,{size},{size}"}] x) => (float y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1) b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2) s = Sigmoid(c) d = Mul(c, s)
        e = Conv<pads=[1,1,1,1], strides=[2,2], group=32>(d, w3)
        f = Conv(e, w4) flat = Reshape(f, six) rows = Transpose<perm=[0,2,1]>(flat)
        {tail} }}"""
    model = parse(
        text,
        w1=noise(32, 3, 3, 3, scale=0.3),
        w2=noise(32, 32, 3, 3, seed=1, scale=0.1),
        w3=noise(32, 1, 3, 3, seed=2, scale=0.3),
        w4=noise(6, 32, 1, 1, seed=3, scale=0.2),
        six=np.array([0, 6, -1]),
        **weights,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    return path


def overflowing(path):
    """Its squares pass FP16's 65,504, though its input and output are modest."""
    text = """g (float[1,64] x) => (float[1,64] y) {
        grown = MatMul(x, gain)
        square = Mul(grown, grown)
        root = Sqrt(square)
        y = Div(root, thousand) }"""
    return save(path, text, gain=1000 * np.eye(64, dtype=np.float32), thousand=floats(1000))


def fragile(path):
    """Four layers. The second makes one channel so large that 8 bits drown the others."""
    text = """g (float[1,4,8,8] x) => (float[1,4,8,8] y) {
        first = Conv(x, same)
        second = Conv(first, stretch)
        negated = Neg(second)
        back = Mul(negated, shrink)
        third = Conv(back, same)
        y = Conv(third, same) }"""
    gains = floats(5000, 1, 1, 1).reshape(4, 1, 1)
    same = np.eye(4, dtype=np.float32)[..., None, None]
    return save(path, text, same=same, stretch=same * gains, shrink=1 / gains)


def feeds(count, *shape, first=0):
    return [noise(*shape, seed=seed) for seed in range(first, first + count)]


def mobilenet_v2(path):
    """The architecture of Sandler et al. (2018), untrained: its weights are inputs."""
    lines, weights = [], []

    def conv(x, before, after, size=1, stride=1, groups=1, clipped=True):
        n, pads = len(weights), [size // 2] * 4
        weights.append(f"float[{after},{before // groups},{size},{size}] w{n}")
        settings = f"strides=[{stride},{stride}], pads={pads}, group={groups}"
        lines.append(f"c{n} = Conv<{settings}>({x}, w{n})" + f" r{n} = Clip(c{n})" * clipped)
        return f"r{n}" if clipped else f"c{n}"

    x, width = conv("x", 3, 32, 3, 2), 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)
    for expansion, after, blocks, stride in (*stages, (6, 160, 3, 2), (6, 320, 1, 1)):
        for block in range(blocks):
            wide = width * expansion
            y = conv(x, width, wide) if expansion > 1 else x
            y = conv(y, wide, wide, 3, 1 if block else stride, groups=wide)
            y = conv(y, wide, after, clipped=False)
            if block:
                lines.append(f"{y}_sum = Add({x}, {y})")
            x, width = y + "_sum" * bool(block), after
    lines.append(f"pooled = GlobalAveragePool({conv(x, width, 1280)}) flat = Flatten(pooled)")
    inputs = ", ".join(["float[1,3,224,224] x", "float[1280,1000] fc", *weights])
    return save(
        path, f"g ({inputs}) => (float[1,1000] y) {{ {' '.join(lines)} y = Gemm(flat, fc) }}"
    )
