import contextlib
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.cameras.stores import Receiver, event, store_events
from tests.fakes import until
from tests.frames.sources.test_rtsp_transports import CONFIG, free_port, is_listening
from tests.serving.page.browsing import (
    AROUND_THE_DOG,
    COUNT_BRIGHT_PIXELS,
    LIVE,
    camera,
    expect_a_new_picture,
    show,
)

pytestmark = pytest.mark.slow
YARD = f"zones = {{ yard = {AROUND_THE_DOG} }}\n"
DOOR = camera("door", f"{LIVE}{YARD}lines = {{ gate = [[0, 1], [160, 1]] }}\n")


def test_todays_counts_are_by_the_browsers_hours_and_outlast_a_restart(page, site):
    # In this zone it is now just past noon, so no midnight can fall within the test.
    now = datetime.now(UTC)
    zone = f"Etc/GMT{now.hour - 12:+d}"
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": zone})
    show(page, site, DOOR)
    ago = [("in", 3), ("in", 3), ("out", 3), ("in", 12), ("in", 13)]
    crossings = [event(kind, utc=(now - timedelta(hours=hours)).isoformat()) for kind, hours in ago]
    store_events(site.service.events, crossings)
    expect(page.locator(".day .total")).to_have_text(["1 visit today", "3 in, 1 out today"])
    hours = page.locator(".day").last.locator(".hours li")
    expect(hours).to_have_count(24)
    expect(hours.nth(9)).to_have_attribute("title", "Hour from 09:00: 2 in, 1 out")
    heights = [bar.bounding_box()["height"] for bar in hours.nth(9).locator(".bar").all()]
    assert heights == pytest.approx([63, 31.5], abs=1)

    site.stop()
    site.start()
    expect(page.locator(".counts .value")).to_have_text(
        ["1 inside now, 2 visits today", "3 in, 1 out today"]
    )


def test_history_is_filtered_and_paged_and_shows_snapshots_behind_the_token(page, site):
    page.add_init_script("localStorage.setItem('evo-token', 'sesame')")
    site.configure(f"{DOOR}[events]\nsnapshots = true\n")
    site.start(token="sesame")
    page.goto(site.server.url)
    rows = page.locator("#events .what")
    expect(page.locator(".thumbnail canvas.painted")).to_have_count(1)
    page.get_by_role("button", name="Snapshot of dog #1 at yard").click()
    assert page.locator("#snapshot canvas.painted").evaluate(COUNT_BRIGHT_PIXELS) > 100
    page.keyboard.press("Escape")

    noon = "2025-05-04T12:00:00.000+00:00"
    store_events(site.service.events, [event(id=id, utc=noon) for id in range(100, 140)])
    expect(rows).to_have_text([f"dog #{id} at gate" for id in range(139, 109, -1)])
    page.get_by_role("button", name="Show older").click()
    expect(rows).to_have_count(41)
    store_events(site.service.events, [event("out", 140, noon, attributes={"hat": "<b>"})])
    expect(rows).to_have_text([f"dog #{id} at gate" for id in range(140, 99, -1)])

    page.get_by_label("Kind").select_option("out")
    expect(page.locator("#events .where")).to_have_text(["door · hat: <b>"])
    page.get_by_label("Day", exact=True).fill("2025-05-08")
    expect(page.get_by_text("No event matches")).to_be_visible()
    page.get_by_label("Day", exact=True).fill("")
    page.get_by_label("Kind").select_option("")
    page.get_by_label("Zone or line").select_option("yard")
    expect(rows).to_have_text(["dog #1 at yard"])


def test_a_store_or_a_receiver_that_fails_is_shown_until_it_is_back(page, site):
    (site.folder / "disk").touch()  # in which no file can be made
    with Receiver(lambda event: 503) as receiver:
        show(page, site, f'{DOOR}[events]\nstore = "disk/a.db"\nwebhooks = ["{receiver.url}"]\n')
        notice = page.locator("#notices li")
        expect(notice).to_contain_text(re.compile("not being stored.*counted: 1 event", re.S))
        expect_a_new_picture(page.locator(".camera .backdrop"))
        (site.folder / "disk").unlink()
        expect(notice).to_contain_text(re.compile("not reach webhook 1.*answered 503", re.S))
        receiver.answer = lambda event: 200
        expect(notice).to_have_count(0)
        expect(page.locator("#events .what")).to_have_text(["dog #1 at yard"])


@contextlib.contextmanager
def running(command, **variables):
    with subprocess.Popen(command.split(), env=os.environ | variables) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def rtsp_camera(port, url):
    with running(f"mediamtx {CONFIG}", MTX_RTSPADDRESS=f"127.0.0.1:{port}"):
        until(lambda: is_listening(port))
        with running(f"""ffmpeg -v fatal -nostdin -re -f lavfi -i testsrc=160x80:5:d=90 -c:v libx264
                -tune zerolatency -g 5 -pix_fmt yuv420p -f rtsp -rtsp_transport tcp {url}"""):
            yield


@pytest.mark.skipif(
    not (shutil.which("mediamtx") and shutil.which("ffmpeg")), reason="needs mediamtx and ffmpeg"
)
def test_a_real_streams_outage_and_return(page, site):
    port = free_port()
    url = f"rtsp://tester:hunter2@127.0.0.1:{port}/door"
    status, picture = page.locator(".camera .status"), page.locator(".camera .backdrop")
    with rtsp_camera(port, url):
        show(page, site, camera("door", f'source = "{url}"\n{YARD}'))
        expect(page.locator(".counts .value")).to_have_text("1 inside now, 1 visit today")
        expect_a_new_picture(picture)
    expect(status).to_have_text("Down")
    expect(page.locator(".message .cause")).to_contain_text(f"127.0.0.1:{port}")
    expect(page.locator(".counts .value")).to_have_text("1 visit today")
    assert "hunter2" not in page.content()
    with rtsp_camera(port, url):
        expect(status).to_have_text("Live")
        expect(page.locator(".message")).to_be_hidden()
        expect_a_new_picture(picture)
        expect(page.locator(".counts .value")).to_have_text("1 inside now, 1 visit today")
        expect(page.locator("#events .kind")).to_have_text(["enter"])  # it is the same visit
