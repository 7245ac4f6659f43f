"""HDR video looks like the ordinary picture that it was made from."""

import av
import numpy as np
import pytest
from PIL import Image
from skimage import data

import evo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transfer", "pixels", "size"),
    [("arib-std-b67", "yuv420p10le", (320, 240)), ("smpte2084", "yuv444p12le", (321, 239))],
)
def test_hdr_is_converted_as_ffmpeg_does_it(tmp_path, ffmpeg, transfer, pixels, size):
    scene = Image.fromarray(data.astronaut()).resize(size)
    scene.save(tmp_path / "a.png")
    ffmpeg(
        f"-i a.png -vf format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:rin=full:t={transfer}"
        f":p=bt2020:m=bt2020nc:r=tv:npl=203,format={pixels} -color_trc {transfer} "
        "-color_primaries bt2020 -colorspace bt2020nc -c:v ffv1 a.mkv"
    )
    with av.open(tmp_path / "a.mkv") as file:
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(template=file.streams.video[0]),
            graph.add("scale", "out_transfer=bt709:out_primaries=bt709"),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()
        graph.push(next(file.decode()))
        expected = graph.pull().to_ndarray().astype(float)
    [frame] = evo.open_source(tmp_path / "a.mkv")
    got = frame.to_array("rgb")
    assert np.abs(got - expected).mean() < 3.5  # of which 4:2:0 chroma is a part
    assert np.abs(got - np.asarray(scene, float)).mean() < 5
