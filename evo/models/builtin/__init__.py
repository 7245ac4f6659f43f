"""The built-in models: where each is published, how it takes its images, and its task."""

from evo.frames.recipe import Preprocess
from evo.models.builtin.downloads import HubFile, WebFile
from evo.models.builtin.kinds import BuiltIn, PublishedOnnx, PublishedWeights
from evo.tasks.decoders.faces import ULTRAFACE_RECIPE
from evo.tasks.decoders.yolo import YOLOX_RECIPE

_IMAGENET_PIXELS = Preprocess(
    color="rgb", scale=1 / 255, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
_CENTER_CROP = _IMAGENET_PIXELS | Preprocess(fit="center-crop", interpolation="cubic-antialias")

_TIMM = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_MICROSOFT = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"
_FACEBOOK = "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
_IMAGENET_LABELS = HubFile(
    *_MICROSOFT, "config.json", "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e"
)

BUILT_IN: dict[str, BuiltIn] = {
    "resnet18": PublishedWeights(
        weights=HubFile(
            *_TIMM,
            "model.safetensors",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
        labels=_IMAGENET_LABELS,
        builder="evo.models.builtin.resnet:build_resnet",
        recipe=_CENTER_CROP | Preprocess(crop_fraction=0.95),
        task={"task": "classify"},
    ),
    "resnet50": PublishedWeights(
        weights=HubFile(
            *_MICROSOFT,
            "model.safetensors",
            "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e",
        ),
        labels=_IMAGENET_LABELS,
        builder="evo.models.builtin.resnet:build_resnet",
        recipe=_CENTER_CROP | Preprocess(crop_fraction=0.875),
        task={"task": "classify"},
    ),
    "detr-resnet50": PublishedWeights(
        weights=HubFile(
            *_FACEBOOK,
            "model.safetensors",
            "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        ),
        labels=HubFile(
            *_FACEBOOK,
            "config.json",
            "e7bcf3992363f27717a863f14b193140ad2e41d4338ee012730e58a92cae17e6",
        ),
        builder="evo.models.builtin.detr:build_detr",
        recipe=_IMAGENET_PIXELS
        | Preprocess(
            fit="short-side", short_side=800, long_side=1333, interpolation="linear-antialias"
        ),
        task={"task": "detect", "decoder": "detr"},
    ),
    "yolox-nano": PublishedOnnx(
        file=WebFile(
            "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/"
            "yolox_nano.onnx",
            "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
        ),
        recipe=YOLOX_RECIPE,
        task={"task": "detect", "decoder": "yolox"},
    ),
    "ultraface": PublishedOnnx(
        file=WebFile(
            "https://raw.githubusercontent.com/Linzaer/"
            "Ultra-Light-Fast-Generic-Face-Detector-1MB/dffdddda9794a50607cba8f318507a28c1c27cab/"
            "models/onnx/version-RFB-320.onnx",
            "34cd7e60aeff28744c657de7a3dc64e872d506741de66987f3426f2b79f88017",
        ),
        recipe=ULTRAFACE_RECIPE,
        task={"task": "detect", "decoder": "ultraface"},
    ),
}
