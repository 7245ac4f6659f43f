import struct
import sys

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

import evo
from evo.frames.images import decode_image, read_image

QUARTERS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
PICTURE = QUARTERS.repeat(64, 0).repeat(64, 1)
THUMBNAIL = PICTURE[::8, ::8]


def box(kind, content, version=None):
    content = content if version is None else bytes([version, 0, 0, 0]) + content
    return struct.pack(">I4s", 8 + len(content), kind) + content


@pytest.fixture(scope="module")
def heic(tmp_path_factory):
    """PICTURE as a phone stores it: item 1 is a grid, and items 2 to 5 are its HEVC tiles."""
    movie = tmp_path_factory.mktemp("heic") / "tiles.mp4"
    options = {"x265-params": "keyint=1:log-level=none:pools=none"}
    with av.open(movie, "w") as container:
        stream = container.add_stream("libx265", 1, options, width=64, height=64)
        for colour in QUARTERS.reshape(4, 3):
            tile = av.VideoFrame.from_ndarray(np.full((64, 64, 3), colour), format="rgb24")
            container.mux(stream.encode(tile.reformat(format="yuv420p", dst_color_range=2)))
        container.mux(stream.encode(None))
    with av.open(movie) as container:
        configuration = container.streams.video[0].codec_context.extradata
        items = [struct.pack(">4B2H", 0, 0, 1, 1, 128, 128)]
        items += [bytes(packet) for packet in container.demux() if packet.size]
    entries = locations = associations = b""
    offset = 0
    for number, item in enumerate(items, 1):
        kind, properties = (b"grid", b"\1\1") if number == 1 else (b"hvc1", b"\2\2\x83")
        hidden = number > 1
        entries += box(b"infe", struct.pack(">B2x?HH4sx", 2, hidden, number, 0, kind))
        locations += struct.pack(">4H2I", number, 1, 0, 1, offset, len(item))
        associations += struct.pack(">H", number) + properties
        offset += len(item)
    properties = b"".join(box(b"ispe", struct.pack(">II", side, side), 0) for side in (128, 64))
    properties = box(b"ipco", properties + box(b"hvcC", configuration))
    parts = [
        box(b"hdlr", struct.pack("4x4s13x", b"pict"), 0),
        box(b"pitm", b"\0\1", 0),
        box(b"iinf", b"\0\5" + entries, 0),
        box(b"iref", box(b"dimg", struct.pack(">6H", 1, 4, 2, 3, 4, 5)), 0),
        box(b"iprp", properties + box(b"ipma", b"\0\0\0\5" + associations, 0)),
        box(b"idat", b"".join(items)),
        box(b"iloc", b"\x44\0\0\5" + locations, 1),
    ]
    head = box(b"ftyp", b"heic\0\0\0\0mif1heic")
    return head + box(b"meta", b"".join(parts), 0) + box(b"mdat", bytes(8))


def assert_whole(frame):
    assert (frame.width, frame.height) == (128, 128)
    np.testing.assert_allclose(frame.to_array("rgb")[32::64, 32::64], QUARTERS, atol=20)


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg", "a"])
def test_a_tiled_heic_is_read_whole(tmp_path, heic, name):
    pytest.importorskip("pi_heif")
    (tmp_path / name).write_bytes(heic)
    [from_source] = evo.open_source(tmp_path / name)
    for frame in from_source, read_image(tmp_path / name), decode_image(heic):
        assert_whole(frame)


def test_a_truncated_heic_is_an_error(heic):
    pytest.importorskip("pi_heif")
    for length in 20, len(heic) // 2:
        with pytest.raises(evo.FrameError, match="truncated"):
            decode_image(heic[:length])


def test_heic_without_its_library_says_what_to_install(tmp_path, heic, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    (tmp_path / "a.heic").write_bytes(heic)
    with pytest.raises(evo.FrameError, match=r"pip install .*pi-heif"):
        list(evo.open_source(tmp_path / "a.heic"))


def test_tiles_and_previews_at_a_url_give_the_whole_picture(tmp_path, heic):
    (tmp_path / "a.heic").write_bytes(heic)
    write_tiff(tmp_path / "a.tif", THUMBNAIL, PICTURE)
    write_tiff(tmp_path / "a.dng", THUMBNAIL, PICTURE)
    for name in "a.heic", "a.tif":
        [frame] = evo.open_source((tmp_path / name).as_uri())
        assert_whole(frame)
    with pytest.raises(evo.FrameError, match="raw photo"):
        list(evo.open_source((tmp_path / "a.dng").as_uri()))


def test_an_avif_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "a.avif", exif=exif)
    [frame] = evo.open_source(tmp_path)
    assert_whole(frame)


def write_tiff(path, *pages, **options):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page, subfiletype=int(page is THUMBNAIL), **options)
    return path


@pytest.mark.parametrize("pages", [(THUMBNAIL, PICTURE), (PICTURE, THUMBNAIL)])
def test_a_tiffs_thumbnail_is_passed_over(tmp_path, pages):
    assert_whole(read_image(write_tiff(tmp_path / "a.tif", *pages)))


@pytest.mark.parametrize("name", ["a.nef", "a.tif", "a"])
def test_a_picture_behind_a_thumbnail_is_refused(tmp_path, name):
    path = tmp_path / name
    with tifffile.TiffWriter(path) as file:
        file.write(THUMBNAIL, subfiletype=1, subifds=1)
        file.write(PICTURE)
    with pytest.raises(evo.FrameError, match="raw photo"):
        list(evo.open_source(path))
    with pytest.raises(evo.FrameError, match="only a 16x16 preview"):
        decode_image(path.read_bytes())


@pytest.mark.parametrize(
    "head", [b"II*\0\x10\0\0\0CR\2\0", b"\0\0\0\x18ftypcrx ", b"FUJIFILMCCD-RAW ", b"IIU\0"]
)
def test_other_makers_raw_photos_are_refused(tmp_path, head):
    (tmp_path / "photo").write_bytes(head + bytes(100))
    with pytest.raises(evo.FrameError, match="raw photo"):
        list(evo.open_source(tmp_path / "photo"))


@pytest.mark.parametrize("suffix", [".gif", ".avif"])
def test_an_animation_that_is_a_video_gives_every_frame(tmp_path, suffix):
    first, second = Image.fromarray(PICTURE), Image.fromarray(255 - PICTURE)
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second], duration=100)
    assert len(list(evo.open_source(tmp_path / f"a{suffix}"))) == 2
