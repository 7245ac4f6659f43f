"""An annotated copy keeps its source's sound, in step with the pictures."""

import itertools

import av
import numpy as np
import pytest

import evo
from evo.output.annotate import AnnotationWriter
from evo.output.records import Record

# The picture turns white at 2 s, and a tone starts at the same time.
PICTURE = "-f lavfi -i color=black:64x48:10:d=4,negate=enable='gte(t,2)'"
TONE = "-f lavfi -i aevalsrc='gte(t,2)*sin(2765*t)/2':d=4:s=48000"
VIDEO = "-c:v libx264 -pix_fmt yuv420p"


@pytest.fixture
def annotate(tmp_path, colours):
    """Writes a source's annotated copy, and returns when it flashes, beeps and falls silent."""
    with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=evo.Classify(1)) as engine:
        result = engine.infer(evo.Frame(np.zeros((8, 8, 3), np.uint8), "rgb"))

    def write(origin, suffix=".mp4", limit=None, **settings):
        target = tmp_path / f"copy{suffix}"
        with (
            AnnotationWriter(target, [], images=0, videos=1, task=evo.Classify()) as writer,
            evo.open_source(origin, **settings) as source,
        ):
            for frame in itertools.islice(source, limit):
                writer.write(Record("a", result, frame=frame))
            if limit is None:
                writer.end_source("a")
        with av.open(target) as file:
            lit = [
                p.time for p in file.decode(video=0) if p.to_ndarray(format="gray")[-1, -1] > 128
            ]
        with av.open(target) as file:
            parts = list(file.decode(audio=0))
        times = np.concatenate([p.time + np.arange(p.samples) / p.sample_rate for p in parts])
        loud = times[np.concatenate([np.abs(p.to_ndarray()[0]) > 0.2 for p in parts])]
        return lit[0], loud[0], loud[-1]

    return write


@pytest.mark.parametrize(
    ("made", "suffix"),
    [
        ("a.mp4", ".mp4"),
        ("a.mp4", ".mkv"),
        ("-c:a libopus a.mkv", ".mov"),
        ("-c:a pcm_mulaw -ar 8000 a.mov", ".mp4"),
        ("-c:a ac3 -output_ts_offset 900 a.ts", ".mp4"),
        ("-bf 0 -c:a pcm_s16le -ac 2 -ar 44100 a.avi", ".mp4"),
        ("-af atrim=1.5 -c:a flac a.mkv", ".mp4"),
        ("-vf trim=1 -c:a flac a.mkv", ".mp4"),
    ],
)
def test_the_sound_is_in_step(tmp_path, ffmpeg, annotate, made, suffix):
    ffmpeg(f"{PICTURE} {TONE} {VIDEO} {made}")
    flash, beep, end = annotate(tmp_path / made.split()[-1], suffix)
    assert (beep - flash, end - flash) == pytest.approx((0, 2), abs=0.03)


@pytest.mark.parametrize(("settings", "length"), [({"limit": 25}, 0.5), ({"max_fps": 1}, 2)])
def test_the_sound_ends_with_the_last_frame(tmp_path, ffmpeg, annotate, settings, length):
    ffmpeg(f"{PICTURE} {TONE} {VIDEO} a.mp4")
    flash, beep, end = annotate(tmp_path / "a.mp4", **settings)
    assert (beep - flash, end - flash) == pytest.approx((0, length), abs=0.03)


@pytest.mark.parametrize("states_its_length", [False, True])
def test_a_url_keeps_its_sound(tmp_path, ffmpeg, serve, annotate, states_its_length):
    ffmpeg(f"{PICTURE} {TONE} {VIDEO} -c:a aac a.ts")

    def respond(request):
        request.begin()
        return request.wfile.write((tmp_path / "a.ts").read_bytes())

    flash, beep, end = annotate(f"{serve() if states_its_length else serve(respond)}/a.ts")
    assert (beep - flash, end - flash) == pytest.approx((0, 2), abs=0.03)


def test_joined_recordings_keep_the_sound_of_both(tmp_path, ffmpeg, annotate):
    ffmpeg(f"{PICTURE} {TONE} {VIDEO} a.ts")
    (tmp_path / "both.ts").write_bytes((tmp_path / "a.ts").read_bytes() * 2)
    flash, _, end = annotate(tmp_path / "both.ts")
    assert end - flash == pytest.approx(6, abs=0.05)
