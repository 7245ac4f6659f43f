import pytest
from PIL import Image

import evo
from evo.output.annotate import AnnotationWriter
from evo.output.records import Record
from tests import clips


@pytest.fixture
def record(colours):
    """Makes the record of a video's first frame, from the video's name."""
    with evo.Engine(colours, preprocess=evo.Preprocess(), postprocess=evo.Classify(1)) as engine:
        result = engine.infer(Image.new("RGB", (8, 8)))
    frame = evo.Frame(clips.flat(0), "rgb", index=0, time=0)
    return lambda source: Record(source, result, frame=frame)


@pytest.mark.parametrize(
    ("ending", "kept"), [(KeyboardInterrupt, ["a.mp4", "b.mp4"]), (RuntimeError, ["a.mp4"])]
)
def test_a_video_is_complete_when_its_source_ends(tmp_path, record, ending, kept):
    def write_two_and_end_one():
        with AnnotationWriter(tmp_path, [], images=0, videos=2, task=evo.Classify()) as writer:
            for source in "a", "b", "a":
                writer.write(record(source))
            writer.end_source("a")
            assert len(list(evo.open_source(tmp_path / "a.mp4"))) == 2
            assert not (tmp_path / "b.mp4").exists()
            raise ending

    with pytest.raises(ending):
        write_two_and_end_one()
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
