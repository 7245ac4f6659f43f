import threading

import pytest

import evo
from evo.cli import inputs
from tests import clips


def test_a_sample_opens_its_sources_at_once_and_closes_them_if_one_fails(tmp_path, monkeypatch):
    good = clips.write(tmp_path / "a.mp4", [clips.flat(9)] * 2)
    (tmp_path / "b.mp4").write_text("not a video")
    both_opening, opened = threading.Barrier(2, timeout=60), []

    def open_source(origin):
        both_opening.wait()
        opened.append(evo.open_source(origin))
        return opened[-1]

    monkeypatch.setattr(inputs, "open_source", open_source)
    frames, _ = inputs.Inputs([str(good)] * 2, {}).sample(3)
    assert [frame.index for frame in frames] == [0, 0, 1]
    with pytest.raises(evo.FrameError, match=r"b\.mp4"):
        inputs.Inputs([str(tmp_path / "b.mp4"), str(good)], {}).sample(3)
    assert list(opened[-1]) == []
