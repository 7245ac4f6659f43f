import io
import json
import re
import tomllib
from functools import partial

import pytest
from PIL import Image
from playwright.sync_api import expect

from evo.config.schema import read_cameras
from evo.serving import server
from evo.serving.http.limits import Limits

MARKUP = "<img src=x onerror=alert(1)>"
LIVE = 'source = "long.mp4"\nengine = "main"\nlive = true\n'
LARGE = 'source = "large.mp4"\nengine = "main"\n'
AROUND_THE_DOG = "[[20, 20], [140, 20], [140, 70], [20, 70]]"
COUNT_BRIGHT_PIXELS = """canvas => canvas.getContext("2d")
    .getImageData(0, 0, canvas.width, canvas.height).data
    .filter((value, position) => position % 4 < 3 && value > 150).length"""


def camera(name, keys=LIVE):
    return f"[cameras.{json.dumps(name)}]\n{keys}"


def show(page, site, config="", **engine):
    site.configure(config, **engine)
    site.start()
    page.goto(site.server.url)


def expect_a_new_picture(canvas):
    expect(canvas).to_have_attribute("data-version", re.compile("."))
    expect(canvas).not_to_have_attribute("data-version", canvas.get_attribute("data-version"))


def click_on_board(page, *shares):
    box = page.locator(".board").bounding_box()
    for x, y in shares:
        page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def test_cameras_events_and_engines_are_shown_with_their_names_as_text(page, site):
    zones = f"zones = {{ {json.dumps(MARKUP)} = {AROUND_THE_DOG} }}\n"
    broken = camera("shed", 'source = "missing.mp4"\nengine = "main"\n')
    show(page, site, camera(MARKUP, LIVE + zones) + broken, devices="FP16:MYRIAD,CPU")
    live, down = page.locator(".camera").nth(0), page.locator(".camera").nth(1)
    expect(live.locator("h3")).to_have_text(MARKUP)
    expect(live.locator(".counts li")).to_have_text(f"{MARKUP}1 inside, 1 visit")
    expect(live.locator(".figures")).to_have_text(re.compile(r"fps · \d+ dropped · 160.80"))
    expect_a_new_picture(live.locator("canvas"))
    assert live.locator("canvas").evaluate(COUNT_BRIGHT_PIXELS) > 200  # the clip itself is black
    expect(down.locator(".message")).to_contain_text(re.compile(r"is down.*missing\.mp4", re.S))
    expect(page.locator("#events .what")).to_have_text([f"dog #1 at {MARKUP}"])
    expect(page.locator(".strings code")).to_have_text(["FP16:MYRIAD,CPU", "latency"])
    expect(page.locator(".devices li:has(.simulated:visible) .name")).to_have_text(["MYRIAD"])
    expect(page.locator(".latency strong")).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator(".rate .line")).to_have_attribute("d", re.compile(r"^M[\d., ]+h0$"))
    expect(page.locator("main img")).to_have_count(0)

    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "badges"),
    [
        ("FP32:BAD", ["simulated", "failing"]),
        ("FP32:BAD,CPU", ["simulated", "failing", "set aside"]),
    ],
)
def test_a_failing_device_is_marked_even_if_it_is_the_last(page, site, devices, badges):
    (site.folder / "bad.toml").write_text(
        'name = "BAD"\nformats = ["FP32"]\nclock_mhz = 1000\n'
        "macs_per_cycle = { default = 100 }\nfaults = { fail_after = 1 }\n"
    )
    show(page, site, '[runtime]\nprofiles = ["bad.toml"]\n' + camera("door"), devices=devices)
    expect(page.locator(".devices .badge:visible")).to_have_text(badges)


@pytest.mark.slow
def test_a_dozen_cameras_all_move_and_a_hidden_tab_asks_for_nothing(page, site):
    keys = f"{LIVE}max_fps = 2\n"
    page.set_viewport_size({"width": 1680, "height": 1600})
    show(page, site, "".join(camera(f"c{number}", keys) for number in range(12)))
    expect(page.locator(".camera canvas[data-version]")).to_have_count(12)
    expect_a_new_picture(page.locator(".camera canvas").last)

    # A headless browser's tabs always count as showing.
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        window.fetches = 0;
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    count_fetches = """() => {
        const realFetch = fetch;
        window.fetches = 0;
        window.fetch = (...details) => (fetches++, realFetch(...details));
    }"""
    page.evaluate(count_fetches)
    page.evaluate(set_hidden, True)
    page.wait_for_timeout(1200)  # longer than both of the page's intervals
    assert page.evaluate("fetches") == 0
    page.evaluate(set_hidden, False)
    expect_a_new_picture(page.locator(".camera canvas").first)


@pytest.mark.slow
def test_outlines_are_copied_as_a_config_in_the_sources_pixels(page, site):
    name, zone = 'a"b\n[c].\x7f', 'caf\u00e9 "x"\\ = \U0001f6aa.'
    old = "lines = { old = [[10.5, 20], [30, 40]] }\n"
    page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
    show(page, site, camera(name, LARGE + old))
    page.locator(".picture").click()
    click_on_board(page, (0.1, 0.1), (0.9, 0.1), (0.5, 0.5))
    page.get_by_role("button", name="Undo point").click()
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_chosen_or_dropped_photo_is_drawn_and_a_bad_one_is_explained(page, site, monkeypatch):
    small_app = partial(server.create_app, limits=Limits(body_bytes=2**20))
    monkeypatch.setattr(server, "create_app", small_app)
    show(page, site)
    photo = io.BytesIO()
    Image.new("RGB", (640, 320)).save(photo, "png")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="choose one").press("Enter")
    chooser.value.set_files({"name": MARKUP, "mimeType": "image/png", "buffer": photo.getvalue()})
    dialog = page.locator("#photo")
    expect(dialog.locator(".summary")).to_have_text(re.compile(r"dog \d+%"))
    expect(dialog.locator("h2")).to_have_text(f"{MARKUP} on main")
    assert dialog.locator("canvas").evaluate(COUNT_BRIGHT_PIXELS) > 200

    drop = """size => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(size)], "zeros.jpg"));
        return transfer;
    }"""
    for size, cause in (100, "image"), (2**21, "larger than the limit"):
        dialog.get_by_role("button", name="Close").click()
        transfer = page.evaluate_handle(drop, size)
        page.locator(".engine").dispatch_event("drop", {"dataTransfer": transfer})
        expect(dialog.locator(".problem")).to_contain_text(cause)
        expect(dialog.locator("canvas")).to_be_hidden()


@pytest.mark.slow
def test_the_page_follows_reloads_and_outlives_its_server(page, site):
    show(page, site)
    example = page.locator("#no-cameras pre")
    expect(example).to_contain_text("[cameras.door]")
    assert tomllib.loads(example.inner_text())["cameras"]["door"]["engine"] == "main"

    site.configure(camera("door"))
    expect_a_new_picture(page.locator(".camera canvas"))
    expect(example).to_be_hidden()

    site.stop()
    expect(page.locator("#offline")).to_be_visible()
    site.configure(camera("door") + camera("yard"))
    site.start()
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator(".camera h3")).to_have_text(["door", "yard"])
    expect_a_new_picture(page.locator(".camera canvas").first)


@pytest.mark.slow
def test_the_token_is_asked_for_once_and_is_never_in_a_url(page, site):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    site.configure(camera("door"))
    site.start(token="sesame-\u00e9\u20ac")
    page.goto(site.server.url)
    field = page.get_by_label("Token")
    field.fill("sesame-wrong")
    field.press("Enter")
    expect(page.locator("#sign-in")).to_contain_text("refused that token")
    field.fill(" sesame-\u00e9\u20ac ")
    field.press("Enter")
    expect_a_new_picture(page.locator(".camera canvas"))

    page.reload()
    expect_a_new_picture(page.locator(".camera canvas"))
    expect(field).to_be_hidden()
    assert [url for url in urls if "sesame" in url] == []


@pytest.mark.slow
def test_an_engine_with_no_recipe_offers_no_photo(page, site, double):
    show(page, site, f"[engines.raw]\nmodel = {json.dumps(str(double))}\n")
    main, raw = page.locator(".engine").first, page.locator(".engine").last
    expect(raw.get_by_text("only tensors")).to_be_visible()
    expect(raw.get_by_text("Drop a photo")).to_be_hidden()
    expect(main.get_by_text("only tensors")).to_be_hidden()
