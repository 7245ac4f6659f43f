"""Write the tutorial's inputs to the current folder: two photos, and a video of a sliding cup."""

import math
import shutil

import av
from photos import CAT, COFFEE
from PIL import Image

WIDTH, HEIGHT = 640, 360
FPS, SECONDS = 4, 200
ROUND_TRIP_SECONDS = 16

shutil.copy(CAT, "cat.png")
shutil.copy(COFFEE, "coffee.png")

tray = Image.open(COFFEE).resize((420, 280))
with av.open("counter.mp4", "w") as video:
    stream = video.add_stream("libx264", rate=FPS, options={"preset": "ultrafast"})
    stream.width, stream.height = WIDTH, HEIGHT
    for index in range(FPS * SECONDS):
        # 0 at the left edge and 1 at the right.
        progress = (1 - math.cos(math.tau * index / FPS / ROUND_TRIP_SECONDS)) / 2
        picture = Image.new("RGB", (WIDTH, HEIGHT), "lightgrey")
        picture.paste(tray, (round(progress * (WIDTH - tray.width)), 40))
        video.mux(stream.encode(av.VideoFrame.from_image(picture)))
    video.mux(stream.encode())
print("Wrote cat.png, coffee.png and counter.mp4")
