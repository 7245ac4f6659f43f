import numpy as np

import evo
from evo.cameras.motion import MotionGate
from evo.tasks.detect import Detection

PERSON = Detection((100, 60, 200, 300), 0.9, 0, "person")


def inferred(pictures, values=lambda number: []):
    """Return the numbers of the frames that are not skipped, at 10 a second, and the gate."""
    gate, numbers = MotionGate(), []
    for number, picture in enumerate(pictures):
        if not gate.can_skip(evo.Frame(picture, "gray", time=number / 10)):
            gate.remember(values(number))
            numbers.append(number)
    return numbers, gate


def scene(patch=None):
    picture = np.full((360, 640), 100, np.uint8)
    if patch:
        picture[patch] = 200
    return picture


def test_a_noisy_still_picture_is_inferred_only_now_and_then():
    noise = np.random.default_rng(0).normal(100, 8, (60, 360, 640)).astype(np.uint8)
    assert inferred(noise)[0] == [0, 1, 2, 52]


def test_a_small_newcomer_is_inferred_at_once():
    pictures = [scene()] * 10 + [scene(np.s_[300:324, 500:512])] * 10
    assert inferred(pictures, lambda _: [PERSON])[0] == [0, 1, 2, 10, 11, 12]


def test_a_known_objects_gesture_is_skipped_but_its_going_is_not():
    pictures = [scene()] * 5 + [scene(np.s_[80:110, 120:150])] * 5 + [scene(np.s_[60:300, 100:200])]
    assert inferred(pictures, lambda _: [PERSON])[0] == [0, 1, 2, 10]


def test_a_slow_change_adds_up():
    assert 16 in inferred([scene() + level for level in range(20)])[0]


def test_a_person_missed_in_the_last_inferred_frame_is_kept():
    _, gate = inferred([scene()] * 9, lambda number: [] if number == 2 else [PERSON])
    assert gate.still_value() == [PERSON]


def test_images_without_times_are_refreshed_by_their_rate():
    gate, numbers = MotionGate(fps=2), []
    for number in range(14):
        if not gate.can_skip(evo.Frame(scene(), "gray", index=number)):
            gate.remember([])
            numbers.append(number)
    assert numbers == [0, 1, 2, 12]
