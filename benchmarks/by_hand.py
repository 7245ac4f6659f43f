"""Each model's pre- and postprocessing, as someone who cares for speed writes it without Evo."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image


@dataclass(frozen=True)
class ResNet:
    short_side: int
    rgb = True
    mean, std = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])

    def scaled(self, width, height):
        short = min(width, height)
        return self.short_side * width // short, self.short_side * height // short

    def window(self, width, height):
        left, top = (round((side - 224) / 2) for side in self.scaled(width, height))
        return left, top, left + 224, top + 224

    def resize(self, bgr):
        """Resize and centre-crop in one step, by asking Pillow for the kept part alone."""
        size = bgr.shape[1::-1]
        box = np.multiply(self.window(*size), [*np.divide(size, self.scaled(*size))] * 2)
        return np.asarray(Image.fromarray(bgr).resize((224, 224), Image.BICUBIC, tuple(box)))

    def plain_resize(self, bgr):
        size = bgr.shape[1::-1]
        resized = Image.fromarray(bgr).resize(self.scaled(*size), Image.BICUBIC)
        return np.asarray(resized.crop(self.window(*size)))

    def answer(self, outputs, size):
        logits = outputs[0][0]
        scores = np.exp(logits - logits.max())
        scores /= scores.sum()
        top = np.argpartition(-scores, 5)[:5]
        return sorted(zip(scores[top].tolist(), top.tolist(), strict=True), reverse=True)


class Yolox:
    rgb = False
    mean, std = np.zeros(3, np.float32), np.ones(3, np.float32)
    grid = np.float32([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(416 // s, 416 // s)])

    def scaled(self, width, height):
        ratio = 416 / max(width, height)
        return int(width * ratio), int(height * ratio)

    def resize(self, bgr):
        width, height = self.scaled(*bgr.shape[1::-1])
        small, grey = cv2.resize(bgr, (width, height)), (114, 114, 114)
        return cv2.copyMakeBorder(small, *self.borders(width, height), 0, value=grey)

    def borders(self, width, height):
        return 0, 416 - height, 0, 416 - width

    plain_resize = resize

    def answer(self, outputs, size):
        likely = outputs[0][0, :, 4] > 0.3
        rows, grid = outputs[0][0, likely], self.grid[likely]
        sizes = np.exp(rows[:, 2:4]) * grid[:, 2:]
        corners = (rows[:, :2] + grid[:, :2]) * grid[:, 2:] - sizes / 2
        boxes = np.hstack([corners, sizes]) * max(size) / 416
        scores = rows[:, 4] * rows[:, 5:].max(1)
        kept = cv2.dnn.NMSBoxes(boxes, scores, 0.3, 0.45)
        return [(scores[n], rows[n, 5:].argmax(), boxes[n]) for n in kept]


class Yolov8(Yolox):
    rgb = True
    std = np.full(3, 255, np.float32)

    def scaled(self, width, height):
        ratio = 320 / max(width, height)
        return round(width * ratio), round(height * ratio)

    def borders(self, width, height):
        top, left = (320 - height) // 2, (320 - width) // 2
        return top, 320 - height - top, left, 320 - width - left

    def answer(self, outputs, size):
        best = outputs[0][0, 4:].max(0)
        likely = best > 0.25
        rows, scores = outputs[0][0][:, likely].T, best[likely]
        top, _, left, _ = self.borders(*self.scaled(*size))
        corners = rows[:, :2] - rows[:, 2:4] / 2 - (left, top)
        boxes = np.hstack([corners, rows[:, 2:4]]) * max(size) / 320
        classes = rows[:, 4:].argmax(1)
        kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.7)
        return [(scores[n], classes[n], boxes[n]) for n in kept]


class UltraFace:
    rgb = True
    mean, std = np.full(3, 127, np.float32), np.full(3, 128, np.float32)

    def scaled(self, width, height):
        return 320, 240

    def resize(self, bgr):
        return cv2.resize(bgr, (320, 240))

    plain_resize = resize

    def answer(self, outputs, size):
        likely = outputs[0][0, :, 1] > 0.7
        scores, boxes = outputs[0][0, likely, 1], outputs[1][0, likely] * np.float32(size * 2)
        boxes[:, 2:] -= boxes[:, :2]
        return [(scores[n], 1, boxes[n]) for n in cv2.dnn.NMSBoxes(boxes, scores, 0.7, 0.3)]


RECIPES = {
    "resnet18": ResNet(235),
    "resnet50": ResNet(256),
    "yolox_nano": Yolox(),
    "yolov8n_320": Yolov8(),
    "rfb320": UltraFace(),
}


@functools.cache
def _tables(recipe):
    return (np.arange(256, dtype=np.float32) - recipe.mean[:, None]) / recipe.std[:, None]


def tensor(recipe, bgr):
    """Preprocess a picture quickly, with look-up tables that write straight into the planes."""
    planes = cv2.split(recipe.resize(bgr))[:: -1 if recipe.rgb else 1]
    result = np.empty((1, 3, *planes[0].shape), np.float32)
    for plane, table, target in zip(planes, _tables(recipe), result[0], strict=True):
        cv2.LUT(plane, table, dst=target)
    return result


def tutorial_tensor(recipe, bgr):
    """Preprocess a picture with plain NumPy, as tutorials do."""
    pixels = recipe.plain_resize(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if recipe.rgb else bgr)
    pixels = (pixels - recipe.mean.astype(float)) / recipe.std
    return np.expand_dims(np.transpose(pixels, (2, 0, 1)), 0).astype(np.float32)
