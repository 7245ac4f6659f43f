"""Other engines on a track's crops: appearance and attributes."""

import dataclasses
import json

import numpy as np
import pyarrow as pa
import pytest

import evo
from evo.cameras.camera import Camera
from evo.cameras.config import read_camera
from evo.cameras.tracking.tracked_task import TrackedTask
from evo.pipeline.items import Item
from evo.tasks.detect import Detection
from tests.specs import hosted

RED, GREEN, BLUE = (250, 0, 0), (0, 250, 0), (0, 0, 250)
ALL = [(0, 0), (1, 0), (1, 1), (0, 1)]
RECIPE = evo.Preprocess(fit="stretch", color="rgb", scale=1 / 25)


@pytest.fixture
def looks(colours, no_compiling):
    with evo.Engine(colours, preprocess=RECIPE, postprocess=evo.Embed()) as engine:
        yield engine


@pytest.fixture
def coats(colours, no_compiling):
    task = evo.Classify(labels=["red", "green", "blue"])
    with evo.Engine(colours, preprocess=RECIPE, postprocess=task) as engine:
        yield engine


def pictured(people, time):
    """Return a frame of people, each a colour and an x, and their detections."""
    pixels = np.zeros((120, 640, 3), np.uint8)
    for colour, x in people:
        pixels[10:110, x : x + 40] = colour
    found = [Detection((x, 10, x + 40, 110), 0.9, 0, "person") for _, x in people]
    return evo.Frame(pixels, "rgb", time=time), found


def follow(tracker, *stretches):
    """Show each list of people for so many frames. Return each frame's tracks, and the events."""
    zone, tracks, events = evo.Zone("all", ALL), [], []
    for people, count in stretches:
        for _ in range(count):
            frame, found = pictured(people, len(tracks) / 10)
            tracks.append(tracker.update(found, frame.time, frame))
            events += zone.update(tracks[-1], frame.time)
    return tracks, events + zone.finish()


def entries(events):
    return [(event.id, event.time) for event in events if event.kind == "enter"]


def test_whoever_comes_back_has_their_id_and_a_stranger_a_new_one(looks):
    away = [], 30
    visits = ([(RED, 100)], 10), away, ([(GREEN, 100)], 10), away, ([(RED, 400)], 10)
    tracks, events = follow(evo.Tracker(appearance=looks), *visits)
    assert entries(events) == [(1, 0), (2, 4), (1, 8)]
    assert {track.id for frame in tracks for track in frame} == {1, 2}
    assert looks.stats().completed <= 12


def test_one_who_was_hidden_for_a_moment_is_on_the_same_visit(looks):
    path = ([(RED, 100)], 10), ([], 5), ([(RED, 300)], 10), ([(RED, 300), (BLUE, 100)], 10)
    tracks, events = follow(evo.Tracker(appearance=looks), *path)
    assert entries(events) == [(1, 0), (2, 2.5)]
    assert [track.id for track in tracks[-1]] == [1, 2]


def test_two_who_look_alike_and_are_seen_together_are_two(looks):
    twins = [(RED, 100), (RED, 400)]
    path = ([(RED, 100)], 10), (twins, 10), ([], 30), (twins, 30)
    tracks, _ = follow(evo.Tracker(appearance=looks), *path)
    assert sorted(track.id for track in tracks[19]) == sorted(t.id for t in tracks[-1]) == [1, 2]


def test_looks_are_remembered_only_for_so_long(looks):
    path = ([(RED, 100)], 10), ([], 60), ([(RED, 100)], 10)
    assert entries(follow(evo.Tracker(appearance=looks, remember=5), *path)[1]) == [(1, 0), (2, 7)]


def test_a_newcomer_who_goes_before_being_recognised_is_still_counted(looks):
    path = ([(RED, 100)], 10), ([], 30), ([(BLUE, 100)], 3), ([], 30)
    _, events = follow(evo.Tracker(appearance=looks), *path)
    assert [(e.id, e.kind, e.time) for e in events[2:]] == [(2, "enter", 4), (2, "leave", 4.2)]


def test_an_attribute_is_what_a_few_crops_mostly_say(coats):
    path = ([(GREEN, 100)], 2), ([(RED, 100)], 100)
    tracks, events = follow(evo.Tracker(attributes={"coat": coats}), *path)
    assert [frame[0].attributes["coat"] for frame in (tracks[0], tracks[-1])] == ["green", "red"]
    assert [event.attributes for event in events] == [{"coat": "green"}, {"coat": "red"}]
    assert coats.stats().completed == 5


def test_clear_crops_replace_those_that_the_edge_cut_off(coats):
    path = ([(GREEN, 0)], 50), ([(RED, 10)], 1)
    tracks, _ = follow(evo.Tracker(attributes={"coat": coats}), *path)
    assert [frame[0].attributes["coat"] for frame in tracks[-2:]] == ["green", "red"]
    assert coats.stats().completed == 4


def test_a_measurement_is_a_median_and_a_failed_crop_a_warning(colours, no_compiling):
    answers = iter([30.0, 90.0, ValueError("no face"), 34.0, 32.0])

    def age(outputs, context):
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    with (
        evo.Engine(colours, preprocess=RECIPE, postprocess=age) as engine,
        pytest.warns(evo.EvoWarning, match="attribute 'age' failed on a crop.*no face"),
    ):
        tracks, _ = follow(evo.Tracker(attributes={"age": engine}), ([(RED, 100)], 30))
    assert tracks[-1][0].attributes == {"age": 33}


def test_engines_that_cannot_do_it_are_refused(looks, coats, colours):
    with pytest.raises(evo.ConfigError, match="needs the task embed, not Classify"):
        evo.Tracker(appearance=coats)
    with pytest.raises(evo.ConfigError, match=r"'coat' takes an evo\.Engine, not 'coats'"):
        evo.Tracker(attributes={"coat": "coats"})
    with (
        evo.Engine(colours, preprocess=RECIPE) as bare,
        pytest.raises(evo.ConfigError, match="task"),
    ):
        evo.Tracker(attributes={"coat": bare})
    with pytest.raises(evo.FrameError, match="needs each frame"):
        evo.Tracker(appearance=looks).update([], 0)


def test_a_camera_keeps_looks_over_a_reload_and_loses_no_one_who_waits(looks, coats, colours):
    track = {"appearance": "looks", "attributes": {"coat": "coats"}}
    table = {"source": "rtsp://door", "engine": "main", "track": track}
    zones = {"all": [list(point) for point in ALL]}
    settings = read_camera(table | {"zones": zones}, colours.parent, ["main", "looks", "coats"])
    engines = {"looks": hosted(looks), "coats": hosted(coats)}

    def show(camera, people_by_frame):
        updates = []
        for index, people in enumerate(people_by_frame):
            frame, found = pictured(people, index / 10)
            result = dataclasses.replace(blank, value=found)
            updates.append(camera.update(Item("door", index, frame, result, None, 0), None))
        return updates

    with evo.Engine(colours, preprocess=RECIPE, postprocess=lambda *_: []) as main:
        blank = main.infer(pictured([], 0)[0])
        old, new = (Camera("door", settings, hosted(main), engines) for _ in range(2))
        show(old, [[(RED, 100)]] * 5 + [[]] * 30)
        new.take_over(old)
        old.finish()
        updates = show(new, [[(RED, 300)]] * 5 + [[]] * 30 + [[(BLUE, 100)]] * 2)
        last = new.finish()
    assert [(e.id, e.kind, e.attributes["coat"]) for e in last.events] == [
        (2, "enter", "blue"),
        (2, "leave", "blue"),
    ]
    assert last.frame_of(last.events[0]) is updates[-1].frame
    [row] = json.loads(json.dumps(new.task.to_json(updates[4].tracks)))
    assert (row["id"], row["attributes"]) == (1, {"coat": "red"})


def test_attributes_have_a_column_in_tables():
    task = TrackedTask(evo.Detect("yolox"), {"coat": evo.Classify()})
    assert task.arrow_type().value_type.field("attributes").type == pa.struct(
        [("coat", pa.string())]
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_six_people_who_come_twice_have_six_ids(data, no_compiling):
    imagenet = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    recipe = evo.Preprocess(fit="stretch", color="rgb", **imagenet)
    people = evo.Detect("yolox", classes=["person"])
    table = evo.Zone("table", [(200, 150), (600, 150), (600, 432), (200, 432)])
    with (
        evo.Engine(data / "models/yolox_nano.onnx", postprocess=people) as detector,
        evo.Engine(data / "models/osnet.onnx", preprocess=recipe, postprocess=evo.Embed()) as looks,
    ):
        tracker, found, events = evo.Tracker(appearance=looks), {}, []
        for start in 0, 140:
            for frame in evo.open_source(data / "video/people.mp4", max_fps=5):
                if not start:
                    found[frame.index] = detector.infer(frame).value
                time = start + frame.time
                events += table.update(tracker.update(found[frame.index], time, frame), time)
    assert [id for id, _ in entries(events)] == [1, 2, 3, 4, 5, 6] * 2
