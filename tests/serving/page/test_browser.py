import json
import re
import threading
import time
import tomllib
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import expect

from evo.cameras.snapshots import encode_jpeg
from evo.cli.serve_setup import open_service
from evo.config.schema import read_cameras
from evo.serving import server
from evo.serving.http.limits import Limits
from tests.fakes import HANG
from tests.serving.page.browsing import (
    AROUND_THE_DOG,
    COUNT_BRIGHT_PIXELS,
    LIVE,
    MARKUP,
    camera,
    expect_a_new_picture,
    show,
)

PHOTO = encode_jpeg(np.zeros((320, 640, 3), np.uint8))


@pytest.mark.slow
def test_cameras_events_and_engines_are_shown_with_their_names_as_text(page, site):
    zones = f"zones = {{ {json.dumps(MARKUP)} = {AROUND_THE_DOG} }}\n"
    broken = camera("shed", 'source = "missing.mp4"\nengine = "main"\n')
    show(page, site, camera(MARKUP, LIVE + zones) + broken, devices="FP16:MYRIAD,CPU")
    live, down = page.locator(".camera").nth(0), page.locator(".camera").nth(1)
    expect(live.locator("h3")).to_have_text(MARKUP)
    expect(live.locator(".counts li")).to_have_text(f"{MARKUP}1 inside now, 1 visit today")
    expect(live.locator(".figures")).to_have_text(re.compile(r"fps · .*160.80"))
    expect_a_new_picture(live.locator(".backdrop"))
    expect(live.locator(".captions span")).to_have_text(["#1 dog 70%", MARKUP])
    assert live.locator(".backdrop").evaluate(COUNT_BRIGHT_PIXELS) > 200  # the clip itself is black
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
    expect(page.locator(".camera .backdrop[data-version]")).to_have_count(12)
    expect_a_new_picture(page.locator(".camera .backdrop").last)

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
    expect_a_new_picture(page.locator(".camera .backdrop").first)


@pytest.mark.slow
def test_a_chosen_or_dropped_photo_is_drawn_and_a_bad_one_is_explained(page, site, monkeypatch):
    small_app = partial(server.create_app, limits=Limits(body_bytes=2**20))
    monkeypatch.setattr(server, "create_app", small_app)
    show(page, site)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="choose one").press("Enter")
    chooser.value.set_files({"name": MARKUP, "mimeType": "image/jpeg", "buffer": PHOTO})
    dialog = page.locator("#photo")
    expect(dialog.locator(".summary")).to_have_text(re.compile(r"dog \d+%"))
    expect(dialog.locator("h2")).to_have_text(f"{MARKUP} on main")
    assert dialog.locator("canvas").evaluate(COUNT_BRIGHT_PIXELS) > 200

    second = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "second.jpg"));
            return transfer;
        }""",
        list(encode_jpeg(np.zeros((64, 64, 3), np.uint8))),
    )
    dialog.locator("canvas").dispatch_event("drop", {"dataTransfer": second})
    expect(dialog.locator("h2")).to_have_text("second.jpg on main")
    expect(dialog.locator("canvas")).to_have_attribute("width", "64")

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
    expect_a_new_picture(page.locator(".camera .backdrop"))
    expect(example).to_be_hidden()

    site.stop()
    expect(page.locator("#offline")).to_be_visible()
    site.configure(camera("door") + camera("yard"))
    site.start()
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator(".camera h3")).to_have_text(["door", "yard"])
    expect_a_new_picture(page.locator(".camera .backdrop").first)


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
    expect_a_new_picture(page.locator(".camera .backdrop"))

    page.reload()
    expect_a_new_picture(page.locator(".camera .backdrop"))
    expect(field).to_be_hidden()
    assert [url for url in urls if "sesame" in url] == []

    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("heading", name="GET /v1/counts")).to_be_visible()
    page.go_back()
    page.get_by_role("button", name="Forget token").click()
    expect(field).to_be_visible()
    assert page.evaluate("localStorage.length") == page.locator(".camera").count() == 0

    site.stop()
    site.start()
    expect_a_new_picture(page.locator(".camera .backdrop"))
    expect(field).to_be_hidden()


@pytest.mark.slow
def test_an_engine_with_no_recipe_offers_no_photo(page, site, double):
    show(page, site, f"[engines.raw]\nmodel = {json.dumps(str(double))}\n")
    main, raw = page.locator(".engine").first, page.locator(".engine").last
    expect(raw.get_by_text("only tensors")).to_be_visible()
    expect(raw.get_by_text("Drop a photo")).to_be_hidden()
    expect(main.get_by_text("only tensors")).to_be_hidden()


@pytest.mark.slow
def test_a_reload_is_told_of_while_it_runs_and_after(page, site, monkeypatch):
    show(page, site, camera("door"))
    notice, good = page.locator("#notices li"), site.config.read_text()
    site.config.write_text(f'{good}"{MARKUP}" = 1\n')
    assert not site.service.reload()
    page.reload()
    expect(notice).to_contain_text(
        re.compile(f"reload failed.*unknown key '{re.escape(MARKUP)}'", re.S)
    )
    expect(notice.get_by_role("button")).to_be_hidden()
    expect(page.locator("#connection")).to_have_text("Needs attention")

    release, read = threading.Event(), site.service._read_setup
    monkeypatch.setattr(site.service, "_read_setup", lambda: release.wait(HANG) and read())
    site.config.write_text(good + camera("yard"))
    reloading = threading.Thread(target=site.service.reload)
    reloading.start()
    expect(notice).to_contain_text("Reloading the config")
    release.set()
    reloading.join()
    expect(notice).to_contain_text(re.compile("was reloaded.*Added camera 'yard'", re.S))
    notice.get_by_role("button", name="Dismiss").click()
    page.reload()
    expect(page.locator("#connection")).to_have_text("Connected")
    expect(notice).to_have_count(0)


@pytest.mark.slow
def test_each_device_has_its_pace_and_max_fps_is_no_trouble(page, site):
    show(page, site, camera("door", f"{LIVE}max_fps = 2\n"), devices="FP16:MYRIAD")
    pace = r"^\d\.\d fps · [\d.]+ ms on this host · [\d.]+ ms modelled$"
    expect(page.locator(".devices .pace")).to_have_text(re.compile(pace))
    expect(page.locator(".since")).to_contain_text("Totals since")
    expect(page.locator(".figures")).not_to_contain_text("dropped")
    assert 'dropped_frames_total{camera="door"} 0.0' in site.server.get("/metrics").body.decode()


@pytest.mark.slow
def test_an_engines_card_has_its_model_its_failures_and_its_refusals(page, site, monkeypatch):
    def fail(*_):
        raise ValueError(f"no {MARKUP} at rtsp://ann:hunter2@127.0.0.1/door")

    show(page, site)
    monkeypatch.setattr("evo.Detect.__call__", fail)
    for body in PHOTO, PHOTO, b"":
        site.server.post("/v1/engines/main/predict", body)
    expect(page.locator(".engine .model")).to_have_text("site/m.onnx")
    expect(page.locator(".troubles .badge")).to_have_text(["2 failed", "1 refused"])
    expect(page.locator(".troubles .cause")).to_contain_text([f"no {MARKUP} at", "body is empty"])
    assert "hunter2" not in page.content()


@pytest.mark.slow
def test_a_request_every_five_seconds_gives_steady_figures(page, site):
    show(page, site)
    started, seen = time.monotonic(), set()
    for number in range(4):
        assert site.server.post("/v1/engines/main/predict", PHOTO).status == 200
        while time.monotonic() < started + 5 * (number + 1):
            page.wait_for_timeout(200)
            if number >= 2:
                rate, latency = page.locator(".charts strong").all_inner_texts()
                seen.add((rate, latency.endswith("ms")))
    assert seen == {("0.2 fps", True)}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["toml", "yaml", "json", None])
def test_the_empty_pages_example_works(page, site, suffix):
    task = {"task": "detect", "decoder": "yolov8"}
    engines = json.dumps({"main": {"model": "m.onnx", "postprocess": task}})
    site.config = site.folder / f"site.{suffix or 'toml'}"
    site.configure()
    if suffix in ("yaml", "json"):
        site.config.write_text(
            f"engines: {engines}\n" if suffix == "yaml" else f'{{"engines": {engines}}}'
        )
    site.start(
        None, None if suffix else open_service(str(site.folder / "m.onnx"), {"detect": "yolov8"})
    )
    page.goto(site.server.url)
    before, example = site.config.read_text() if suffix else "", page.locator("#no-cameras pre")

    def paste():
        text = example.inner_text()
        site.config.write_text(f"{{{text}{before[1:]}" if suffix == "json" else before + text)

    expect(example).to_contain_text("rtsp://")
    paste()
    assert list(read_cameras(site.config)) == ["door"]  # which is only read, and never opened
    page.get_by_label("address").fill("large.mp4")
    paste()
    if suffix:
        assert site.service.reload()
    else:
        site.stop()
        site.start()
    expect(page.locator(".camera .captions")).to_contain_text("dog")
