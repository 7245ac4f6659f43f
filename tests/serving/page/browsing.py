"""What the tests of the page do again and again."""

import json
import re

from playwright.sync_api import expect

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
