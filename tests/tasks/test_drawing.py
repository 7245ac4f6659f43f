import numpy as np
import pytest

import evo
from evo.tasks.drawing import Canvas, captions, fonts, to_rgb


def paint(draw, width=320, height=200):
    """Returns the RGB pixels of a black picture after `draw(canvas)`."""
    picture = np.zeros((height, width, 3), np.uint8)
    canvas = Canvas(picture)
    draw(canvas)
    canvas.finish()
    return picture[..., ::-1]


@pytest.fixture
def written(monkeypatch):
    """Collects the text and the rectangle of each caption that is written."""
    found, write = [], captions.CaptionLayout._write

    def spy(self, text, left, top, color):
        height, width = fonts.render(text, self._size).shape
        found.append((text, (left, top, left + width, top + height)))
        write(self, text, left, top, color)

    monkeypatch.setattr(captions.CaptionLayout, "_write", spy)
    return found


@pytest.mark.parametrize(("width", "height"), [(96, 64), (640, 480), (3840, 2160), (2000, 60)])
def test_a_crowds_captions_stay_inside_and_apart(written, width, height):
    random = np.random.default_rng(0)
    corners = random.uniform(-0.1, 1, (300, 2)) * (width, height)
    boxes = np.hstack([corners, corners + np.maximum((width / 5, height / 5), 50)])

    def draw(canvas):
        for number, box in enumerate(boxes):
            canvas.draw_box(box, f"thing {number}", number)
        canvas.draw_text("count")

    paint(draw, width, height)
    assert [text for text, _ in written[:2]] == ["count", "thing 0"]
    covered = np.zeros((height, width), np.uint8)
    for _, (x1, y1, x2, y2) in written:
        assert 0 <= x1 < x2 <= width
        assert 0 <= y1 <= y2 - 12 < y2 <= height
        covered[y1:y2, x1:x2] += 1
    assert covered.max() == 1


def test_boxes_in_one_place_each_get_a_caption(written):
    paint(lambda canvas: [canvas.draw_box((50, 50, 200, 150), name) for name in "abcd"])
    assert [text for text, _ in written] == list("abcd")


def test_a_caption_does_not_hide_a_small_object(written):
    def draw(canvas):
        canvas.draw_box((100, 100, 120, 120), "face 99%")
        canvas.draw_box((105, 80, 115, 95))

    assert not paint(draw)[83:93, 108:113].any()
    assert len(written) == 1


@pytest.mark.parametrize(("count", "captioned"), [(5, 5), (70, 0)])
def test_small_boxes_have_captions_unless_they_are_a_crowd(written, count, captioned):
    def draw(canvas):
        for number in range(count):
            x, y = number % 10 * 60, number // 10 * 60
            canvas.draw_box((x, y, x + 15, y + 20), "face 99%")

    paint(draw, 640, 480)
    assert len(written) == captioned


def test_a_long_caption_is_shortened_and_keeps_its_score(written):
    paint(lambda canvas: canvas.draw_text("long " * 10_000 + "87%"))
    [(text, (_, _, right, _))] = written
    assert text.endswith("... 87%")
    assert 280 < right <= 320


@pytest.mark.parametrize("side", [1, 8, 28])
def test_a_tiny_picture_gets_what_fits(side):
    assert paint(lambda canvas: canvas.draw_text("seven 99%"), side, side).any()


@pytest.mark.parametrize(("color", "ink"), [((0, 0, 90), 255), ((255, 255, 0), 0)])
def test_text_contrasts_with_its_background(color, ink):
    pixels = paint(lambda canvas: canvas.draw_text("HHHH", color), 2000, 2000)
    assert tuple(pixels[0, 0]) == color
    assert (pixels[:40, :80] == ink).all(axis=2).any()


@pytest.fixture
def use_font(monkeypatch):
    def forget():
        for cached in fonts.render, fonts.line_width, fonts._font:
            cached.cache_clear()

    forget()
    yield lambda name: monkeypatch.setenv("EVO_FONT", name)
    forget()


def test_the_users_font_tells_letters_beyond_ascii_apart(use_font):
    use_font("DejaVuSans.ttf")
    letters = "?éèжшλπ"
    try:
        assert len({fonts.render(letter, 20).tobytes() for letter in letters}) == len(letters)
    except evo.ConfigError:
        pytest.skip("needs the DejaVu fonts")


def test_a_font_that_is_missing_or_lacks_letters_is_reported(use_font):
    use_font("")
    with pytest.warns(evo.EvoWarning, match="Set EVO_FONT"):
        fonts.render("猫", 20)
    use_font("nowhere.ttf")
    with pytest.raises(evo.ConfigError, match=r"EVO_FONT=nowhere\.ttf names no font"):
        fonts.render("cat", 21)


@pytest.mark.parametrize("origin", [(10, 20), (-5, -8), (310, 195), (400, 0), (-50, 0)])
def test_a_mask_is_cut_at_the_pictures_edges(origin):
    mask = np.random.default_rng(0).random((20, 30)) > 0.5
    expected = np.zeros((600, 700), bool)
    x, y = np.add(origin, 100)
    expected[y : y + 20, x : x + 30] = mask
    pixels = paint(lambda canvas: canvas.draw_mask(mask, origin))
    assert np.array_equal(pixels.any(axis=2), expected[100:300, 100:420])


def test_an_overlay_is_stretched_and_lies_under_earlier_boxes():
    def draw(canvas):
        canvas.draw_box((10, 10, 100, 100), color=2)
        canvas.draw_overlay(np.full((1, 2, 3), (200, 100, 0), np.uint8), [[1, 0.5]])

    pixels = paint(draw)
    assert pixels[150, [0, -1]].tolist() == [[200, 100, 0], [100, 50, 0]]
    assert tuple(pixels[50, 10]) == to_rgb(2)


def test_a_polygon_is_closed_and_unknown_points_are_left_out():
    points = [(50, 50), (150, 50), (np.nan, np.nan), (150, 150), (50, 150)]
    assert paint(lambda canvas: canvas.draw_line(points, closed=True))[100, 50].any()
    assert not paint(lambda canvas: canvas.draw_line(points))[100, 50].any()
    dots = paint(lambda canvas: canvas.draw_points([*points, (1e30, 0)])).any(axis=2)
    assert (dots[50, 50], dots[50, 100], dots[0, 0]) == (True, False, False)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda canvas: canvas.draw_box((0, 0, np.nan, 1)), "four finite numbers"),
        (lambda canvas: canvas.draw_points(np.ones((2, 3))), "rows of x, y"),
        (lambda canvas: canvas.draw_mask(np.ones((1, 2, 2))), "height and a width"),
        (lambda canvas: canvas.draw_overlay(np.ones((2, 2, 3))), "uint8"),
        (lambda canvas: canvas.draw_text("a", "red"), "red, green, blue"),
    ],
)
def test_bad_arguments_are_named(draw, message):
    with pytest.raises(evo.EvoError, match=message):
        paint(draw)
