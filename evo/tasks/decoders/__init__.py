"""The built-in decoders: each detector family's recipe, and how to read its outputs."""

from evo.tasks.decoders import detr, faces, yolo
from evo.tasks.decoders.base import Candidates, Decoder

__all__ = ["DECODERS", "Candidates", "Decoder"]

# Where several could read a model's shapes, an error suggests them in this order.
DECODERS = {
    "yolox": yolo.YOLOX,
    "yolov8": yolo.YOLOV8,
    "yolo11": yolo.YOLOV8,
    "yolo26": yolo.YOLOV8,
    "yolov5": yolo.YOLOV5,
    "detr": detr.DETR,
    "ultraface": faces.ULTRAFACE,
    "yunet": faces.YUNET,
    "scrfd": faces.SCRFD,
}
