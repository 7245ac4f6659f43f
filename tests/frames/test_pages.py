"""Image files that hold several pictures."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import evo
from evo.frames.images import read_image
from evo.frames.sources.source import read_next
from tests.programs import evo_command

SHADES = [20, 120, 220]
PAGES = [np.full((32, 48, 3), shade, np.uint8) for shade in SHADES]


def save(path, **options):
    first, *others = map(Image.fromarray, PAGES)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def shades(source):
    """Return each frame's shade, and each error's text."""
    with evo.open_source(source) as frames:
        contents = [read.content for read in iter(lambda: read_next(frames), None)]
    return [x.to_array("rgb").max() if isinstance(x, evo.Frame) else str(x) for x in contents]


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp", ".avif"])
def test_a_source_gives_every_picture_and_one_picture_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", duration=100)
    assert shades(path) == shades(tmp_path) == pytest.approx(SHADES, abs=2)
    times = [frame.time for frame in evo.open_source(path)]
    assert times == ([None] * 3 if suffix == ".tif" else pytest.approx([0, 0.1, 0.2]))
    with pytest.raises(evo.FrameError, match=f"a{suffix} has several pages or frames"):
        read_image(path)


def test_a_phones_extra_views_are_no_pages(tmp_path):
    path = save(tmp_path / "a.mpo")
    assert shades(path) == [read_image(path).to_array("rgb").max()] == [20]


def test_pages_may_differ_in_kind_and_have_thumbnails(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PAGES[2][::4, ::4], subfiletype=1)
        file.write(PAGES[0], compression="zlib")
        file.write(PAGES[2][::4, ::4], subfiletype=1)
        file.write(np.zeros((8, 8), np.float32))
        twelve_bits = [(281, "H", 3, (4095,) * 3, False)]
        file.write(PAGES[1].astype(np.uint16) << 4, extratags=twelve_bits)
        file.write(PAGES[2][:20, :, 0])
    first, error, *others = shades(tmp_path / "a.tif")
    assert [first, *others] == SHADES
    assert error.startswith("Frame 1: ") and "32-bit" in error
    assert shades((tmp_path / "a.tif").as_uri())[2:] == others


@pytest.mark.filterwarnings("ignore:.*(Corrupt EXIF|Truncated File)")
@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_a_truncated_file_ends_with_an_error(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    first, *_, last = shades(path)
    assert first == SHADES[0] and "truncated" in last


def test_a_stack_that_lists_one_page_is_not_taken_for_one_picture(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack(PAGES)[..., 0], imagej=True, truncate=True)
    assert "ImageJ stack of 3 pictures" in shades(tmp_path / "a.tif")[1]


def test_a_run_has_a_row_and_a_drawing_for_each_page(colours, tmp_path):
    path = save(tmp_path / "scan.tif")
    flags = "--json", "--task", "classify", "--fit", "stretch", "--annotate", tmp_path
    done = evo_command("run", colours, path, *flags)
    assert [json.loads(line)["frame"] for line in done.stdout.splitlines()] == [0, 1, 2], done
    assert len(list(tmp_path.glob("scan.00000[012].jpg"))) == 3


@pytest.mark.parametrize("column", ["path", "bytes"])
def test_a_ray_row_gives_a_row_for_each_page(colours, tmp_path, column):
    pytest.importorskip("pyarrow")
    path = save(tmp_path / "scan.tif")
    cell = str(path) if column == "path" else path.read_bytes()
    batch = {"source": np.array(["scan"]), column: np.array([cell], object)}
    [table] = evo.RayEngine(colours, preprocess=evo.Preprocess())(batch)
    assert table.select(["frame", "error"]).to_pydict() == {"frame": [0, 1, 2], "error": [None] * 3}
