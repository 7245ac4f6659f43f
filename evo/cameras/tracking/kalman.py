"""Constant-velocity Kalman filters for many boxes at once, in seconds and not in frames.

A box is its centre's x and y, its width and its height. The four are filtered independently, so
each has a 2x2 covariance and no matrix needs inverting. Noise is in units of the box's own size,
which makes the filter the same for near and far objects and for any resolution.
"""

from collections.abc import Sequence

import numpy as np

from evo._util.tensors import Array

# Variances for x, y, width and height. A size changes more slowly than a position.
_MEASUREMENT = np.array([0.05, 0.05, 0.08, 0.08]) ** 2
_POSITION_PER_SECOND = np.array([0.02, 0.02, 0.02, 0.02])
_VELOCITY_PER_SECOND = np.array([0.3, 0.3, 0.03, 0.03])
_FIRST_VELOCITY = np.array([1.5, 1.5, 0.3, 0.3]) ** 2
_LONG_STRIDE, _MAX_STRIDE = 0.5, 100  # in sizes, for each frame
_STRIDE_CHANGE = 0.2  # of a long stride, from one frame to the next

# The first axis of the state, whose others are the box and its four coordinates.
_POSITION, _VELOCITY, _POSITION_VARIANCE, _COVARIANCE, _VELOCITY_VARIANCE = range(5)


class BoxFilters:
    """One filter for each row. Boxes go in and come out as x1, y1, x2, y2."""

    def __init__(self) -> None:
        self._state = np.empty((5, 0, 4))

    def add(self, boxes: Array) -> None:
        """Append a filter for each box, at rest."""
        self._state = np.concatenate([self._state, _at_rest(boxes)], axis=1)

    def restart(self, rows: list[int], boxes: Array) -> None:
        """Put some filters at rest on these boxes."""
        self._state[:, rows] = _at_rest(boxes)

    def launch(self, row: int, last: Sequence[float], box: Sequence[float], seconds: float) -> None:
        """Put a filter on a box, moving as it did from the last one, so many seconds before."""
        self.restart([row], np.array([box]))
        before, after = _centres_and_sizes(np.array([last, box]))[:, :2]
        self._state[_VELOCITY, row, :2] = (after - before) / seconds

    def keep(self, rows: list[int]) -> None:
        """Drop every filter but these."""
        self._state = self._state[:, rows]

    def predict(self, seconds: float) -> None:
        """Move every box on in time."""
        position, velocity, position_variance, covariance, velocity_variance = self._state
        strides = np.abs(velocity[:, :2]) * seconds / np.maximum(position[:, 2:], 1e-6)
        if strides.max(initial=0) > _LONG_STRIDE:  # what moves far may also change its speed much
            surplus = np.clip(strides - _LONG_STRIDE, 0, _MAX_STRIDE)
            velocity_variance[:, :2] += (_STRIDE_CHANGE * surplus / seconds) ** 2
        position += velocity * seconds
        np.maximum(position[:, 2:], 1e-6, out=position[:, 2:])
        added = _VELOCITY_PER_SECOND * seconds
        position_variance += seconds * (2 * covariance + seconds * velocity_variance)
        position_variance += _POSITION_PER_SECOND * seconds + added * (seconds**2 / 3)
        covariance += seconds * (velocity_variance + added / 2)
        velocity_variance += added

    def correct(self, rows: list[int], boxes: Array) -> None:
        """Update some filters with the boxes that were seen."""
        state = self._state[:, rows]
        position, velocity, position_variance, covariance, velocity_variance = state
        error = _centres_and_sizes(boxes) - position
        total_variance = position_variance + _MEASUREMENT
        position_gain, velocity_gain = (
            position_variance / total_variance,
            covariance / total_variance,
        )
        position += position_gain * error
        velocity += velocity_gain * error
        velocity_variance -= velocity_gain * covariance
        covariance *= 1 - position_gain
        position_variance *= 1 - position_gain
        self._state[:, rows] = state

    def stop_growing(self, rows: list[int]) -> None:
        """Keep some boxes at their size. An unseen one would otherwise shrink or swell for ever."""
        self._state[_VELOCITY, rows, 2:] = 0

    def boxes(self) -> Array:
        position = self._state[_POSITION]
        centres, halves = position[:, :2], position[:, 2:] / 2
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def speeds(self) -> Array:
        """Return how fast each box moves along x and along y, in pixels a second."""
        return np.abs(self._state[_VELOCITY, :, :2])

    def uncertainty(self) -> Array:
        """Return the standard deviation of each box's position, as a share of its size."""
        return np.sqrt(self._state[_POSITION_VARIANCE, :, 0])


def _at_rest(boxes: Array) -> Array:
    state = np.zeros((5, len(boxes), 4))
    state[_POSITION] = _centres_and_sizes(boxes)
    state[_POSITION_VARIANCE], state[_VELOCITY_VARIANCE] = _MEASUREMENT, _FIRST_VELOCITY
    return state


def _centres_and_sizes(boxes: Array) -> Array:
    first, second = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([(first + second) / 2, second - first], axis=1)
