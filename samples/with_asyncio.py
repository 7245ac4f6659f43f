"""Frames from asyncio. Decoding and inference happen on Evo's threads, so the loop stays free."""

import asyncio

from photos import PHOTOS

import evo


async def name(engine, photo):
    result = await engine.infer_async(photo)
    print(photo.name, result.value[0].label)


async def main(engine):
    await asyncio.gather(*(name(engine, photo) for photo in PHOTOS))


with evo.Engine("resnet18", run_mode="throughput", postprocess=evo.Classify(top=1)) as engine:
    asyncio.run(main(engine))
