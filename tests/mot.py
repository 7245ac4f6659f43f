"""The MOT15 sequences in the test data, and their scores by motmetrics."""

from unittest import mock

import motmetrics
import numpy as np

import evo
from evo.tasks.detect import Detection

SEQUENCES = "TUD-Campus", "TUD-Stadtmitte"
FPS = 25


def read(data, sequence, file):
    return np.loadtxt(data / "tracks" / sequence / file, delimiter=",")


def detections_by_frame(data, sequence):
    """Return each frame's Detections, by its number."""
    rows = read(data, sequence, "det.txt")
    return {
        number: [
            Detection((x, y, x + width, y + height), score, 0, "person")
            for x, y, width, height, score in rows[rows[:, 0] == number, 2:7].tolist()
        ]
        for number in range(1, int(rows[:, 0].max()) + 1)
    }


def scores(data, choose=list):
    """Return MOTA and IDF1, in per cent. `choose` picks the frames and their order."""
    tallies = []
    for sequence in SEQUENCES:
        truth, frames = read(data, sequence, "gt.txt"), detections_by_frame(data, sequence)
        tracker, tally = evo.Tracker(), motmetrics.MOTAccumulator(auto_id=True)
        numbers = choose(list(frames))
        for number in numbers:
            tracks = tracker.update(frames[number], abs(number - numbers[0]) / FPS)
            boxes = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in (t.box for t in tracks)]
            true = truth[truth[:, 0] == number]
            with mock.patch.object(np, "asfarray", np.float64, create=True):  # gone in numpy 2
                distances = motmetrics.distances.iou_matrix(true[:, 2:6], boxes, 0.5)
            tally.update(true[:, 1].astype(int), [track.id for track in tracks], distances)
        tallies.append(tally)
    table = motmetrics.metrics.create().compute_many(
        tallies, metrics=["mota", "idf1"], generate_overall=True
    )
    return tuple(100 * table.iloc[-1])
