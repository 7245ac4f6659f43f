"""The 80 classes of the COCO data set, in the order that detectors number them."""

from collections.abc import Sequence

from evo._util.tensors import TensorSpec

COCO = tuple(
    name.replace("_", " ")
    for name in """
    person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant stop_sign
    parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella
    handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat baseball_glove
    skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl banana apple
    sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant bed
    dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink
    refrigerator book clock vase scissors teddy_bear hair_drier toothbrush
    """.split()  # noqa: SIM905
)

# DETR numbers the classes by COCO's category ids, from 1 to 90, of which these were never used.
_UNUSED_IDS = 0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83
_BY_ID = dict(zip((number for number in range(91) if number not in _UNUSED_IDS), COCO, strict=True))
COCO_BY_CATEGORY_ID = tuple(_BY_ID.get(number, "N/A") for number in range(91))

_MANY_BOXES = 300  # an axis longer than this runs over boxes, not over their values


def infer_coco_labels(outputs: Sequence[TensorSpec]) -> tuple[str, ...] | None:
    """Return COCO's labels if an output has a score for each of its classes, or else None."""
    for spec in outputs:
        shape = spec.shape or ()
        if len(shape) in (2, 3):
            rows, columns = shape[-2:]
            # Class scores alone, after a box, or after a box and objectness.
            if columns in (80, 84, 85) and (len(shape) == 3 or rows != 1):
                return COCO
            if rows in (80, 84) and (not isinstance(columns, int) or columns > _MANY_BOXES):
                return COCO
            if columns in (91, 92) and len(shape) == 3:
                return COCO_BY_CATEGORY_ID
        # A raw head, with one anchor in each cell or three.
        if (len(shape) == 4 and shape[1] in (85, 255)) or (len(shape) == 5 and shape[4] == 85):
            return COCO
    return None
