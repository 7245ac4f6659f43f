"""Exports tiny random models with optimum, and records what transformers makes of some pictures.

    python export_with_transformers.py FOLDER [NAME ...]

It runs in the environment that `make test-slow` builds, and reads FOLDER/*.png. Each model gets
FOLDER/NAME/ with its export, and a PICTURE.npz of the processor's tensor and the pipeline's answer.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as t
from optimum.exporters.onnx import main_export
from PIL import Image

CLASSIFY, EMBED, DETECT = "image-classification", "feature-extraction", "object-detection"
SEMANTIC, DEPTH = "semantic-segmentation", "depth-estimation"
LABELS = {"id2label": {0: "ant", 1: "bee", 2: "cat"}}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT |= {"image_size": 32, "patch_size": 16}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2}
SWIN |= {"patch_size": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8, 12, 16], "depths": [1] * 4}
RESNET |= {"layer_type": "basic"}
DETR = {"d_model": 16, "num_queries": 6, "encoder_layers": 1, "decoder_layers": 1, **LABELS}
DETR |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
DETR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
NECK = {"neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 4}


def square(side):
    return {"height": side, "width": side}


def cropping(kind, short_side, side):
    return kind(size={"shortest_edge": short_side}, crop_size=square(side))


def vit(problem_type=None, labels=LABELS):
    config = t.ViTConfig(**VIT, **labels, problem_type=problem_type)
    return CLASSIFY, t.ViTForImageClassification(config), t.ViTImageProcessor(size=square(32))


def resnet():
    processor = t.ConvNextImageProcessor(size={"shortest_edge": 384}, resample=3, **IMAGENET)
    return CLASSIFY, t.ResNetForImageClassification(t.ResNetConfig(**RESNET, **LABELS)), processor


def convnext():
    config = t.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], **LABELS)
    processor = t.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.9, **IMAGENET)
    return CLASSIFY, t.ConvNextForImageClassification(config), processor


def deit():
    model = t.DeiTForImageClassificationWithTeacher(t.DeiTConfig(**VIT, **LABELS))
    return CLASSIFY, model, t.DeiTImageProcessor(size=square(39), crop_size=square(32))


def beit():
    model = t.BeitForImageClassification(t.BeitConfig(**VIT, **LABELS))
    return CLASSIFY, model, t.BeitImageProcessor(size=square(32), do_center_crop=False)


def swin():
    model = t.SwinForImageClassification(t.SwinConfig(**SWIN, **LABELS))
    return CLASSIFY, model, t.ViTImageProcessor(size=square(32), resample=3, **IMAGENET)


def mobilenet():
    sizes = {"image_size": 64, "depth_multiplier": 0.1, "finegrained_output": False}
    config = t.MobileNetV2Config(**sizes, **LABELS)
    processor = cropping(t.MobileNetV2ImageProcessor, 71, 64)
    return CLASSIFY, t.MobileNetV2ForImageClassification(config), processor


def mobilevit():
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [4] * 7, "num_attention_heads": 2}
    model = t.MobileViTForImageClassification(t.MobileViTConfig(image_size=64, **sizes, **LABELS))
    return CLASSIFY, model, cropping(t.MobileViTImageProcessor, 75, 64)


def efficientnet(**processor):
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
    config = t.EfficientNetConfig(image_size=64, **sizes, **LABELS)
    processor = t.EfficientNetImageProcessor(size=square(64), **IMAGENET, **processor)
    return CLASSIFY, t.EfficientNetForImageClassification(config), processor


def dinov2():
    return EMBED, t.Dinov2Model(t.Dinov2Config(**VIT)), cropping(t.BitImageProcessor, 37, 32)


def swin_backbone():
    return EMBED, t.SwinModel(t.SwinConfig(**SWIN)), t.ViTImageProcessor(size=square(32))


def clip():
    model = t.CLIPVisionModel(t.CLIPVisionConfig(**VIT))
    return EMBED, model, cropping(t.CLIPImageProcessor, 32, 32)


def siglip():
    model = t.SiglipVisionModel(t.SiglipVisionConfig(**VIT))
    return EMBED, model, t.SiglipImageProcessor(size=square(32))


def detr():
    backbone = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = t.DetrConfig(backbone_config=t.ResNetConfig(**RESNET), **backbone, **DETR)
    processor = t.DetrImageProcessor(size={"shortest_edge": 80, "longest_edge": 133})
    return DETECT, t.DetrForObjectDetection(config), processor


def rt_detr():
    backbone = t.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    sizes = {"encoder_in_channels": [8, 12, 16], "decoder_in_channels": [16] * 3}
    config = t.RTDetrConfig(backbone_config=backbone, encoder_hidden_dim=16, **sizes, **DETR)
    return DETECT, t.RTDetrForObjectDetection(config), t.RTDetrImageProcessor(size=square(64))


def yolos():
    config = t.YolosConfig(**VIT | {"image_size": [80, 128]}, num_detection_tokens=6, **LABELS)
    processor = t.YolosImageProcessor(size={"shortest_edge": 80, "longest_edge": 140})
    return DETECT, t.YolosForObjectDetection(config), processor


def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4}
    config = t.SegformerConfig(decoder_hidden_size=8, **sizes, **LABELS)
    processor = t.SegformerImageProcessor(size=square(64))
    return SEMANTIC, t.SegformerForSemanticSegmentation(config), processor


def dpt():
    layers = {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3], "image_size": 64}
    config = t.DPTConfig(**VIT | layers, **NECK)
    return DEPTH, t.DPTForDepthEstimation(config), t.DPTImageProcessor(size=square(64))


def depth_anything(**settings):
    layers = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "patch_size": 14}
    backbone = t.Dinov2Config(**VIT | layers, reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 8, "head_hidden_size": 4, **NECK}
    config = t.DepthAnythingConfig(backbone_config=backbone, **sizes, **settings)
    processor = t.DPTImageProcessor(
        size=square(70), keep_aspect_ratio=True, ensure_multiple_of=14, **IMAGENET
    )
    return DEPTH, t.DepthAnythingForDepthEstimation(config), processor


MODELS = {
    "vit": vit,
    "vit-single-label": lambda: vit("single_label_classification"),
    "vit-multi-label": lambda: vit("multi_label_classification"),
    "vit-regression": lambda: vit("regression", {"id2label": {0: "age"}}),
    "vit-one-score": lambda: vit(None, {"id2label": {0: "defect"}}),
    "resnet": resnet,
    "convnext": convnext,
    "deit": deit,
    "beit": beit,
    "swin": swin,
    "mobilenet-v2": mobilenet,
    "mobilevit": mobilevit,
    "efficientnet": lambda: efficientnet(rescale_offset=True, rescale_factor=1 / 127.5),
    "dinov2": dinov2,
    "swin-backbone": swin_backbone,
    "clip": clip,
    "siglip": siglip,
    "detr": detr,
    "rt-detr": rt_detr,
    "yolos": yolos,
    "segformer": segformer,
    "dpt": dpt,
    "depth-anything": depth_anything,
    "depth-anything-metric": lambda: depth_anything(depth_estimation_type="metric", max_depth=20),
}


def enliven(model):
    """Draw weights with which the answer depends on the picture, as the usual small ones do not."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            if module.bias is not None:
                torch.nn.init.uniform_(module.bias, 0, 0.2)
        elif isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)
    for name, parameter in model.named_parameters():
        if name.endswith(("tokens", "_token", "position_embeddings")):
            torch.nn.init.normal_(parameter)
    return model.eval()


def export(task, model, processor, folder):
    source = folder / "source"
    model.save_pretrained(source)
    processor.save_pretrained(source)
    if model.config.model_type != "depth_anything":
        main_export(str(source), folder, task=task, do_validation=False)  # as optimum-cli does
        return
    # optimum does not know this family. The published files have free sizes, as this one does.
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    torch.onnx.export(
        model,
        (torch.rand(1, 3, 70, 98),),
        folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["predicted_depth"],
        dynamic_axes={"pixel_values": {0: "batch_size", 2: "height", 3: "width"}},
        dynamo=False,
    )


def answer(task, model, processor, picture):
    """Return the pipeline's answer as arrays."""

    def run(name, **options):
        return t.pipeline(name, model, image_processor=processor)(picture, **options)

    if task == CLASSIFY:
        # The pipeline leaves a regression alone from transformers 5 on, which optimum cannot use.
        is_regression = model.config.problem_type == "regression"
        found = run(task, function_to_apply="none" if is_regression else None)
        return {key: [each[key] for each in found] for key in ("label", "score")}
    if task == EMBED:
        return {"vector": run("image-feature-extraction", pool=True)[0]}
    if task == DEPTH:
        return {"depth": run(task)["predicted_depth"].numpy()}
    with torch.no_grad():  # these two pipelines round the boxes, and split the map into pictures
        outputs = model(processor(picture, return_tensors="pt")["pixel_values"])
    sizes = [picture.size[::-1]]
    if task == SEMANTIC:
        return {"classes": processor.post_process_semantic_segmentation(outputs, sizes)[0].numpy()}
    [found] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes)
    labels = [model.config.id2label[int(label)] for label in found["labels"]]
    return {"label": labels, "score": found["scores"].numpy(), "box": found["boxes"].numpy()}


def main(root, names):
    warnings.simplefilter("ignore")  # tracing has much to say
    t.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for name in names or MODELS:
        torch.manual_seed(0)
        task, model, processor = MODELS[name]()
        enliven(model)
        references = {}
        for path in root.glob("*.png"):
            picture = Image.open(path)
            tensor = processor(picture, return_tensors="np")["pixel_values"]
            references[path.stem] = {"tensor": tensor, **answer(task, model, processor, picture)}
        export(task, model, processor, root / name)
        for stem, arrays in references.items():
            np.savez(root / name / f"{stem}.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
