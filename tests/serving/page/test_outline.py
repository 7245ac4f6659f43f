import json
import tomllib

import pytest
import tomli_w
from PIL import Image
from playwright.sync_api import expect

from evo.config.schema import read_cameras
from tests.serving.page.browsing import (
    AROUND_THE_DOG,
    COUNT_BRIGHT_PIXELS,
    LARGE,
    LIVE,
    camera,
    click_on_board,
    show,
)

pytestmark = pytest.mark.slow
TRIANGLE = (0.1, 0.2), (0.9, 0.2), (0.5, 0.9)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_dialog(page):
    page.get_by_role("button", name="Zones and lines").click()


def shapes(page):
    return tomllib.loads(page.locator("#outline textarea").input_value())


def names(page):
    return {kind: list(table) for kind, table in shapes(page).items()}


def test_outlines_are_copied_as_a_config_in_the_sources_pixels(page, site):
    name, zone = 'a"b\n[c].\x7f', 'caf\u00e9 "x"\\ = \U0001f6aa.'
    old = "lines = { old = [[10.5, 20], [30, 40]] }\n"
    page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
    show(page, site, camera(name, LARGE + old))
    open_dialog(page)
    click_on_board(page, (0.1, 0.1), (0.9, 0.1), (0.5, 0.5))
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="Copy")).to_be_disabled()
    click_on_board(page, (0.5, 0.9))
    page.get_by_label("Name").fill(zone)
    page.get_by_role("button", name="Add another").click()
    page.get_by_label("Line", exact=True).check()
    page.locator(".board").focus()
    for key in "Enter", "Enter", "ArrowRight", "Shift+ArrowDown", "Enter":
        page.keyboard.press(key)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    page.keyboard.press("Escape")

    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("body > textarea").press("ControlOrMeta+V")
    copied = page.locator("body > textarea").input_value()
    table = tomllib.loads(copied)
    assert table["lines"] == {"old": [[10.5, 20], [30, 40]], "line1": [[1000, 500], [1040, 501]]}
    corners = [number for point in table["zones"][zone] for number in point]
    assert corners == pytest.approx([200, 100, 1800, 100, 1000, 900], abs=3)
    site.configure(camera(name, LARGE + copied))
    assert len(read_cameras(site.config)[name].zones) == 1
    expect(page.locator(".counts .name")).to_have_text([zone, "old", "line1"])


def test_a_camera_that_has_changed_size_is_outlined_in_fractions(page, site):
    folder = site.config.parent / "frames"
    folder.mkdir()
    for number, width in enumerate([200, 800]):
        Image.new("RGB", (width, width // 2)).save(folder / f"{number}.png")
    keys = 'source = "frames"\nengine = "main"\nfps = 5\nlines = { old = [[0, 25], [100, 25]] }\n'
    show(page, site, camera("door", keys))
    expect(page.get_by_text("ended", exact=False).first).to_be_visible()
    page.locator(".picture").click()
    click_on_board(page, (0.1, 0.1), (0.9, 0.1), (0.5, 0.9))
    table = tomllib.loads(page.locator("#outline textarea").input_value())
    assert table["lines"] == {"old": [[0, 0.25], [0.5, 0.25]]}
    corners = [number for point in table["zones"]["zone1"] for number in point]
    assert corners == pytest.approx([0.1, 0.1, 0.9, 0.1, 0.5, 0.9], abs=0.01)


def test_no_shape_is_lost_or_invented_and_any_can_be_undone_or_removed(page, site):
    show(page, site, camera("door", f"{LARGE}lines = {{ old = [[0, 0.5], [1, 0.5]] }}\n"))
    open_dialog(page)
    click_on_board(page, *TRIANGLE)
    page.get_by_label("Line", exact=True).check()
    assert names(page) == {"zones": ["zone1"], "lines": ["old"]}
    click_on_board(page, (0.2, 0.6), (0.8, 0.6))
    assert names(page) == {"zones": ["zone1"], "lines": ["old", "line1"]}

    button(page, "Remove old").click()
    button(page, "Remove zone1").click()
    assert names(page) == {"zones": [], "lines": ["line1"]}
    for _ in range(5):
        button(page, "Undo").click()
    expect(page.get_by_label("Zone", exact=True)).to_be_checked()
    assert names(page) == {"zones": ["zone1"], "lines": ["old"]}

    click_on_board(page, (0.95, 0.6))
    expect(page.locator(".hint")).to_contain_text("crosses itself")
    expect(button(page, "Copy")).to_be_disabled()
    expect(button(page, "Add another")).to_be_disabled()
    assert names(page)["zones"] == []


@pytest.mark.parametrize("suffix", ["toml", "yaml", "json"])
def test_the_lines_follow_a_reload_in_the_configs_own_format(page, site, suffix):
    engines = {"main": {"model": "m.onnx", "postprocess": {"task": "detect", "decoder": "yolov8"}}}
    odd, corners = 'no: "é"\x85#', [[0.123456, 0], [1, 0], [1, 1]]
    site.config = site.folder / f"site.{suffix}"

    def write(lines):
        if suffix == "toml":
            site.configure(camera("door", LARGE + lines))
            return
        head, keys = json.dumps(engines), lines or '"track": true'
        site.config.write_text(
            f"engines: {head}\ncameras:\n  door:\n    source: large.mp4\n{lines}"
            if suffix == "yaml"
            else f'{{"engines": {head}, "cameras": {{"door": {{{keys}, "source": "large.mp4"}}}}}}',
            "utf-8",
        )
        assert not site.service or site.service.reload()

    write("")
    site.start()
    page.goto(site.server.url)
    open_dialog(page)
    click_on_board(page, *TRIANGLE)
    zones = {"zone1": corners, odd: {"points": corners, "dwell": 20}}
    write(
        {
            "toml": tomli_w.dumps({"cameras": {"door": {"zones": zones}}}),
            "yaml": f"    zones: {json.dumps(zones)}\n",
            "json": f'"zones": {json.dumps(zones)}',
        }[suffix]
    )
    expect(page.locator(".shapes li")).to_have_count(2)
    expect(page.get_by_label("Name")).to_have_value("zone2")
    write(page.locator("#outline textarea").input_value())
    door = read_cameras(site.config)["door"]
    assert list(dict(door.zones)) == ["zone1", odd, "zone2"]
    assert (dict(door.zones)[odd][0], door.dwells) == ((0.123456, 0), ((odd, 20),))
    expect(page.locator(".shapes li")).to_have_count(3)
    expect(page.get_by_label("Name")).to_have_value("zone3")


def test_a_zone_outside_the_picture_can_be_redrawn(page, site):
    outside = "zones = { yard = { points = [[900, 900], [990, 900], [990, 990]], dwell = 5 } }\n"
    show(page, site, camera("door", LIVE + outside))
    expect(page.locator(".message")).to_contain_text("outside the picture")
    open_dialog(page)
    button(page, "Remove yard").click()
    button(page, "Undo").click()
    click_on_board(page, *TRIANGLE)
    page.get_by_label("Name").fill("yard")
    assert shapes(page)["zones"]["yard"]["dwell"] == 5
    site.configure(camera("door", LIVE + page.locator("#outline textarea").input_value()))
    expect(page.locator(".camera .status")).to_have_text("Live")
    assert names(page)["zones"] == ["yard"]


def test_on_a_phone_captions_are_legible_and_copy_is_in_view(page, site):
    page.set_viewport_size({"width": 360, "height": 640})
    show(page, site, camera("door", f"{LARGE}zones = {{ yard = {AROUND_THE_DOG} }}\n"))
    captions = page.locator(".camera .captions span")
    expect(captions).to_have_count(2)
    picture = page.locator(".picture").bounding_box()
    for caption in captions.all():
        assert caption.evaluate("text => getComputedStyle(text).fontSize") == "12px"
        assert caption.bounding_box()["y"] >= picture["y"]
    assert page.locator(".camera .sketch").evaluate(COUNT_BRIGHT_PIXELS) > 20
    for each in page.locator(".camera button").all():
        assert each.bounding_box()["y"] >= picture["y"] + picture["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    open_dialog(page)
    click_on_board(page, *TRIANGLE)
    expect(button(page, "Copy")).to_be_in_viewport(ratio=1)
    expect(page.locator(".board")).to_be_in_viewport(ratio=0.99)
