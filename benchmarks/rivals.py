"""Evo and its peers behind one interface: `side(work)` gives each frame's answer, in order.

In latency mode a peer takes one frame at a time on all the cores. Its instances share one loaded
model, and take turns on it so that the cores are never oversubscribed.
"""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import evo  # first, to turn telemetry off

# isort: split
import cv2
import onnxruntime as ort
import openvino as ov
from openvino.preprocess import ColorFormat, PaddingMode, PrePostProcessor, ResizeAlgorithm

from benchmarks import by_hand
from benchmarks.work import CORES

TASKS = {
    "resnet18": evo.Classify(),
    "resnet50": evo.Classify(),
    "yolox_nano": evo.Detect("yolox"),
    "yolov8n_320": evo.Detect("yolov8"),
    "rfb320": evo.Detect("ultraface"),
}


class Evo:
    def __init__(self, case):
        model = case.model if case.model.startswith("resnet") else case.published
        settings = {"postprocess": TASKS[case.model]} if case.kind != "tensors" else {}
        settings |= {"pixel_format": case.kind} if case.kind in ("bgr", "nv12") else {}
        self._engines = [evo.Engine(model, "FP32:CPU", case.mode, **settings) for _ in range(4)]
        self._kind, self._mode = case.kind, case.mode

    def __call__(self, work, instance):
        if (self._kind, self._mode) == ("tensors", "latency"):  # there is nothing to overlap
            return [list(self._engines[instance].infer(x).outputs.values()) for x in work]
        results = self._engines[instance].map(
            evo.open_source(work) if self._kind == "video" else work
        )
        if self._kind == "tensors":
            return [list(result.outputs.values()) for result in results]
        return [[(found.score, found.class_id) for found in result.value] for result in results]

    def close(self):
        for engine in self._engines:
            engine.close()


class Peer:
    to_tensor = staticmethod(by_hand.tensor)

    def __init__(self, case):
        self.case, self.recipe = case, by_hand.RECIPES[case.model]
        self.lock = threading.Lock()

    def items(self, work):
        if self.case.kind != "video":
            yield from work
            return
        video = cv2.VideoCapture(str(work))
        while (read := video.read())[0]:
            yield read[1]

    def preprocess(self, item):
        """Return the model's input, and the picture's size."""
        if self.case.kind == "tensors":
            return item, None
        if self.case.kind == "jpeg":
            item = cv2.imread(str(item))
        elif self.case.kind == "nv12":
            item = cv2.cvtColor(item, cv2.COLOR_YUV2BGR_NV12)
        return self.to_tensor(self.recipe, item), item.shape[1::-1]

    def postprocess(self, outputs, size):
        return self.recipe.answer(outputs, size) if size else outputs

    def close(self):
        pass


class Tutorial(Peer):
    """onnxruntime as tutorials use it: default settings, the published file and a plain loop."""

    to_tensor = staticmethod(by_hand.tutorial_tensor)

    def __init__(self, case):
        super().__init__(case)
        ort.set_default_logger_severity(3)
        self._session = ort.InferenceSession(case.published)
        self._name = self._session.get_inputs()[0].name

    def __call__(self, work, instance):
        ready = map(self.preprocess, self.items(work))
        return [
            self.postprocess(self._session.run(None, {self._name: x}), size) for x, size in ready
        ]


class Onnxruntime(Peer):
    def __init__(self, case):
        super().__init__(case)
        options = ort.SessionOptions()
        options.intra_op_num_threads = CORES if case.mode == "latency" else 1
        if case.kind != "tensors" and case.instances > 1:  # the others need the idle core
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = ort.InferenceSession(case.cleaned, options)
        self._name = self._session.get_inputs()[0].name
        self._pool = ThreadPoolExecutor(CORES)

    def __call__(self, work, instance):
        if self.case.mode == "latency":
            return [self._run_exclusively(item) for item in self.items(work)]
        answers, window = [], deque()
        for item in self.items(work):
            window.append(self._pool.submit(self._run_concurrently, item))
            if len(window) > 4 * CORES:
                answers.append(window.popleft().result())
        return answers + [future.result() for future in window]

    def _run_exclusively(self, item):
        x, size = self.preprocess(item)
        with self.lock:
            outputs = self._session.run(None, {self._name: x})
        return self.postprocess(outputs, size)

    def _run_concurrently(self, item):
        x, size = self.preprocess(item)
        return self.postprocess(self._session.run(None, {self._name: x}), size)

    def close(self):
        self._pool.shutdown()


class OpenVino(Peer):
    """OpenVINO, with OpenCV's preprocessing."""

    def __init__(self, case):
        super().__init__(case)
        core = ov.Core()
        settings = {"PERFORMANCE_HINT": case.mode.upper(), "INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(self.adapt(core.read_model(case.cleaned)), "CPU", settings)
        self._request = compiled.create_infer_request()
        self._queue = ov.AsyncInferQueue(compiled, 2 * CORES)
        self._queue.set_callback(self._done)

    def adapt(self, model):
        return model

    def __call__(self, work, instance):
        answers = []
        for x, size in map(self.preprocess, self.items(work)):
            answers.append(answer := Future())
            with self.lock:
                if self.case.mode == "latency":
                    self._request.infer(x, share_inputs=True, share_outputs=True)
                    self._done(self._request, (answer, size, x))
                else:
                    self._queue.start_async(x, (answer, size, x), share_inputs=True)
        return [answer.result() for answer in answers]

    def _done(self, request, details):
        answer, size, _ = details
        outputs = [out.data if size else out.data.copy() for out in request.output_tensors]
        answer.set_result(self.postprocess(outputs, size))

    def close(self):
        self._queue.wait_all()
        self._queue.set_callback(lambda *_: None)  # or the queue would keep this object for ever


class OpenVinoWhole(OpenVino):
    """OpenVINO with its own preprocessing, which needs pictures of one size."""

    def adapt(self, model):
        (width, height), recipe = self.case.size, self.recipe
        builder = PrePostProcessor(model)
        source, steps = builder.input().tensor(), builder.input().preprocess()
        builder.input().model().set_layout(ov.Layout("NCHW"))
        source.set_element_type(ov.Type.u8).set_spatial_static_shape(height, width)
        if self.case.kind == "nv12":
            source.set_color_format(ColorFormat.NV12_SINGLE_PLANE)
            steps.convert_color(ColorFormat.BGR)
        else:
            source.set_layout(ov.Layout("NHWC")).set_color_format(ColorFormat.BGR)
        width, height = recipe.scaled(*self.case.size)
        if isinstance(recipe, by_hand.ResNet):
            left, top, right, bottom = recipe.window(*self.case.size)
            steps.resize(ResizeAlgorithm.RESIZE_BICUBIC_PILLOW, height, width)
            steps.crop([0, top, left, 0], [1, bottom, right, 3])
        else:
            steps.resize(ResizeAlgorithm.RESIZE_LINEAR, height, width)
        steps.convert_element_type(ov.Type.f32)
        if isinstance(recipe, by_hand.Yolox):
            top, bottom, left, right = recipe.borders(width, height)
            steps.pad([0, top, left, 0], [0, bottom, right, 0], 114.0, PaddingMode.CONSTANT)
        if recipe.rgb:
            steps.convert_color(ColorFormat.RGB).mean(recipe.mean.tolist()).scale(
                recipe.std.tolist()
            )
        return builder.build()

    def preprocess(self, item):
        return item.reshape(1, *item.shape[:2], -1), self.case.size


def peers_for(case):
    whole = {"OpenVINO, own preprocessing": OpenVinoWhole} if case.size else {}
    return {"onnxruntime": Onnxruntime, "OpenVINO": OpenVino, **whole, "tutorial": Tutorial}
