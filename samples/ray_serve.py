"""Classify over HTTP: `serve run ray_serve:app`, then POST an image's bytes to port 8000."""

from ray import serve
from starlette.responses import JSONResponse

import evo

CPUS = 1


@serve.deployment(ray_actor_options={"num_cpus": CPUS})
class Classifier:
    def __init__(self):
        run_mode = f"throughput:cpu_threads({CPUS})"
        self.engine = evo.Engine("resnet18", run_mode=run_mode, postprocess=evo.Classify(top=3))

    async def __call__(self, request):
        try:
            result = await self.engine.infer_async(await request.body())
        except evo.FrameError as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return [each._asdict() for each in result.value]


app = Classifier.bind()
