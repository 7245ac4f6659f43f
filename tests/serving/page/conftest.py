"""A real service and server for the page, and a real Chromium to open it in."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests import clips
from tests.fakes import HANG
from tests.serving.sites import Site
from tests.tasks.test_detect import ROWS, fixed

CHROMIUM = Path("/usr/bin/chromium")
FLAGS = [
    "--disable-gpu",  # emulating one is far slower than doing without
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """The model, a small clip that plays for two minutes, and a large one that ends at once."""
    folder = tmp_path_factory.mktemp("media")
    fixed(folder, ROWS.T)
    times = [number / 5 for number in range(600)]
    clips.write(folder / "long.mp4", [clips.flat(0, 160, 80)] * 600, times=times)
    clips.write(folder / "large.mp4", [clips.flat(0, 2000, 1000)] * 4)
    return folder


@pytest.fixture
def site(media, tmp_path):
    site = Site(shutil.copytree(media, tmp_path / "site"))
    yield site
    site.stop()


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM.exists():
        pytest.skip(f"there is no {CHROMIUM}; on Debian, install chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=HANG * 1000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        with contextlib.closing(chromium):
            yield chromium


@pytest.fixture
def page(browser, site):
    """A tab. The test fails if a script does, or if the page asks for anything from elsewhere."""
    problems, urls = [], []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda report: problems.append(report.error.message))
        context.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        yield context.new_page()
    assert problems == []
    assert [url for url in urls if not url.startswith(f"{site.server.url}/")] == []
