"""The `evo eval` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evo.cli import options
from evo.cli.unused_flags import warn_unused
from evo.errors import ConfigError


@options.with_flag_groups(*options.MODEL_GROUPS)
def eval(
    flags: options.Flags,
    arguments: Annotated[
        list[str],
        Argument(
            metavar="MODEL... IMAGES",
            help="One or more models (leave them out with --config), and then a folder of images "
            "or a glob in quotes.",
        ),
    ],
    truth: Annotated[
        Path,
        Option(
            metavar="LABELS",
            help="A JSON file in COCO's form, a folder of YOLO's text files or, for a classifier, "
            "a folder that has a subfolder of images for each class.",
        ),
    ],
    formats: Annotated[
        str | None,
        Option(metavar="FP32,BF16,I8", help="Score each model in each of these number formats."),
    ] = None,
    per_class: Annotated[bool, Option("--per-class", help="Add a line for each class.")] = False,
    as_json: options.Json = False,
) -> None:
    """Score models against labels, and show their accuracy beside their speed.

    `evo eval model.onnx images/ --truth labels/ --formats FP32,I8 --calibration photos/`
    """
    from evo.cli.accuracy import print_accuracy, read_candidates

    *models, images = arguments
    if not models and "config" not in flags:
        raise ConfigError("Give a model and images: evo eval model.onnx photos/ --truth labels/")
    warn_unused(flags, ["top"], "the best five classes are scored")
    warn_unused(flags, ["score"], "AP counts every object that scores above 0.001")
    candidates = read_candidates(models, flags, formats)
    raise typer.Exit(0 if print_accuracy(candidates, images, truth, per_class, as_json) else 1)
