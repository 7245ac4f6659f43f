"""What a camera keeps over a reload, what it tells of its visits, and what it ignores."""

# ruff: noqa: F811

import dataclasses

import pytest

import evo
from evo.cameras import scene
from evo.cameras.camera import Camera
from evo.cameras.cameras import Cameras
from evo.pipeline.items import Item
from tests import clips
from tests.cameras.test_cameras import YARD, engine, settings  # noqa: F401

ALL = (("all", ((0, 0), (1, 0), (1, 1), (0, 1))),)


@pytest.fixture
def live(settings):
    return dataclasses.replace(settings, source_options=(("live", True),))


@pytest.fixture
def show(engine, monkeypatch):
    """Give a camera ten frames a second, from its source's time 0, and return their updates."""
    clock = [100.0]
    monkeypatch.setattr(scene, "perf_counter", lambda: clock[0])

    def show(camera, count, is_empty=False):
        updates = []
        for index in range(count):
            clock[0] += 0.1
            frame = evo.Frame(clips.flat(0, 640, 320), "rgb", index=index, time=index / 10)
            result = engine.infer(frame)
            result = dataclasses.replace(result, value=[]) if is_empty and index > 4 else result
            updates.append(camera.update(Item("door", index, frame, result, None, 0), None))
        return updates

    return show


def reloaded(old, **changes):
    new = Camera("door", dataclasses.replace(old.settings, **changes), old.engine)
    new.take_over(old)
    return new, old.finish()


def told(*updates):
    events = (event for update in updates for event in update.events)
    return [(e.name, e.kind, e.id, e.seconds and round(e.seconds, 2)) for e in events]


@pytest.mark.parametrize(
    "changes",
    [{"engine": "other"}, {"tracker_options": (("patience", 3),)}, {"dwells": (("yard", 9),)}],
)
def test_a_visit_outlasts_a_change_of_anything_but_its_zone(engine, live, show, changes):
    old = Camera("door", live, engine)
    show(old, 10)
    new, last = reloaded(old, **changes)
    assert new.counts()["yard"]["enter"] == 1
    assert told(last, *show(new, 10), new.finish()) == [("yard", "leave", 1, 1.9)]


def test_zones_come_and_go_alone(engine, live, show):
    old = Camera("door", live, engine)
    show(old, 10)
    unstarted, last = reloaded(old, zones=YARD + ALL)
    both = Camera("door", unstarted.settings, engine)
    both.take_over(unstarted)
    updates = show(both, 10)
    assert told(last, *updates) == [("all", "enter", 1, None)]
    assert updates[-1].occupancy == {"yard": 1, "all": 1}
    new, last = reloaded(both, zones=ALL)
    assert told(last) == [("yard", "leave", 1, 1.9)]
    assert told(new.finish()) == [("all", "leave", 1, 0.9)]


def test_another_source_keeps_the_counts_and_repeats_no_id(engine, live, show):
    old = Camera("door", live, engine)
    old.number_after(40)
    show(old, 10)
    new, last = reloaded(old, source="b.mp4")
    assert told(last, *show(new, 3)) == [("yard", "leave", 41, 0.9), ("yard", "enter", 42, None)]
    assert new.counts() == {"yard": {"enter": 2, "leave": 1}}


def test_a_file_that_is_read_again_is_counted_only_by_a_new_zone(engine, settings):
    camera = Camera("door", settings, engine)
    list(Cameras([camera]))
    for expected in ["all", "all"], []:
        camera, _ = reloaded(camera, zones=YARD + ALL)
        assert [name for name, *_ in told(*Cameras([camera]))] == expected
        assert camera.counts() == {name: {"enter": 1, "leave": 1} for name in ("yard", "all")}


def test_an_open_visit_and_its_leave_are_of_the_last_sighting(engine, live, show):
    camera = Camera("door", live, engine)
    updates = show(camera, 8, is_empty=True)
    [visit] = camera.open_visits()
    last = camera.finish()
    assert [visit] == last.events
    assert (visit.source, visit.time, visit.box) == ("door", 0.4, (240, 120, 400, 200))
    assert last.frame_of(visit) is updates[4].frame
    assert (camera.open_visits(), last.occupancy) == ([], {"yard": 0})


@pytest.mark.parametrize("zones", [(), YARD])
@pytest.mark.parametrize(("top", "found"), [(0.6, 0), (0.7, 1)])
def test_an_object_that_stands_in_an_ignored_area_is_left_out(
    engine, settings, show, zones, top, found
):
    ignore = (((0, top), (1, top), (1, 1), (0, 1)),)
    camera = Camera("door", dataclasses.replace(settings, zones=zones, ignore=ignore), engine)
    updates = show(camera, 3)
    assert {len(update.result.value) for update in updates} == {found}
    assert len(told(*updates)) == found * len(zones)
