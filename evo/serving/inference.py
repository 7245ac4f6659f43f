"""Takes an HTTP request through an engine: admission, decoding, inference and encoding.

The event loop only moves bytes. The count of each engine's requests changes only on its thread.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from evo._util.text import unknown
from evo.engine.hosted import HostedEngine
from evo.engine.result import Result
from evo.errors import ConfigError
from evo.models.processors import Prepared
from evo.scheduling.reply import FutureReply
from evo.serving.http.bodies import Buffers
from evo.serving.http.errors import RETRY_SOON
from evo.serving.http.limits import Limits
from evo.serving.monitoring.activity import cause_of
from evo.serving.provider import EngineProvider
from evo.tasks.boxes import require_boxes

T = TypeVar("T")


class DirectRoute(APIRoute):
    """Calls an endpoint that takes the request and returns a response, with no injection.

    FastAPI's handling of dependencies and results costs time even where there are none.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


class Inference:
    """What the routes that run an engine share: the engines, their queues and the buffers."""

    def __init__(self, provider: EngineProvider, limits: Limits) -> None:
        self.provider = provider
        self.limits = limits
        self.buffers = Buffers(limits)
        self.pending = Counter[str]()  # requests under way, by the engine's name
        # One thread, since parsing holds the GIL and takes many times the body's size.
        self._parser = ThreadPoolExecutor(1, "http-parser")

    def find_engine(self, name: str) -> HostedEngine:
        """Return an engine for its description, or raise a 404."""
        engine = self.provider.engines.get(name)
        if engine is None:
            raise self._not_found(name)
        return engine

    @contextlib.asynccontextmanager
    async def admit(self, request: Request, name: str) -> AsyncIterator[tuple[HostedEngine, bytes]]:
        """Read a request's body, then keep a place in an engine's queue while the block lasts.

        In this order, a slow upload holds neither a place nor an engine that a reload would close.
        """
        with self.noting_trouble(name):
            self._check_room(name, self.find_engine(name))  # to refuse without reading
            async with self.buffers.body_of(request) as body:
                with self.place_in_queue(name) as engine:
                    yield engine, body

    @contextlib.contextmanager
    def noting_trouble(self, name: str) -> Iterator[None]:
        """Add whatever the block raises to an engine's activity."""
        try:
            yield
        except HTTPException as refusal:
            self.provider.activity(name).note("refused", refusal.detail)
            raise
        except Exception as error:
            self.provider.activity(name).note("failed", cause_of(error))
            raise

    @contextlib.contextmanager
    def place_in_queue(self, name: str) -> Iterator[HostedEngine]:
        """Keep an engine open, and a place in its queue, while the block lasts."""
        with contextlib.ExitStack() as stack:
            try:
                engine = stack.enter_context(self.provider.use(name))
            except KeyError:
                raise self._not_found(name) from None
            self._check_room(name, engine)
            self.pending[name] += 1
            try:
                yield engine
            finally:
                self.pending[name] -= 1

    @contextlib.asynccontextmanager
    async def admit_image(
        self, request: Request, name: str
    ) -> AsyncIterator[tuple[HostedEngine, bytes]]:
        """Do as `admit` does, but refuse an engine that takes no images."""
        async with self.admit(request, name) as (engine, body):
            if not takes_images(engine):
                raise HTTPException(
                    400,
                    f"{name!r} has no preprocessing recipe, so it takes no images. Give it one on "
                    "the server, or send tensors to /v2/models/NAME/infer.",
                )
            yield engine, body

    async def parse(self, work: Callable[[], T]) -> T:
        """Parse a body on another thread."""
        return await asyncio.get_running_loop().run_in_executor(self._parser, work)

    def _check_room(self, name: str, engine: HostedEngine) -> None:
        limit = engine.max_pending
        if self.pending[name] >= limit:
            raise HTTPException(
                429,
                f"The queue of {name!r} is full, with {limit} requests. Try again shortly, or "
                "raise the engine's max_pending.",
                RETRY_SOON,
            )

    def _not_found(self, name: str) -> HTTPException:
        names = list(self.provider.engines)
        return HTTPException(404, f"The URL has an {unknown('engine', name[:100], names)}")


def takes_images(engine: HostedEngine) -> bool:
    """Return whether an engine has a preprocessing recipe."""
    return engine.processors.preprocessor is not None


def is_detector(engine: HostedEngine) -> bool:
    """Return whether an engine finds boxes in images, by the rule that cameras go by."""
    try:
        require_boxes("Detections", engine.processors.postprocess)
    except ConfigError:
        return False
    return takes_images(engine)


async def run_frame(
    request: Request, engine: HostedEngine, x: bytes | Prepared, encode: Callable[[Result], T]
) -> T:
    """Run one frame and return `encode` of its result. It is cancelled if the client leaves.

    `encode` runs on the worker that finished the frame, which saves a hand-off between threads.
    """
    reply = engine.new_reply()
    encoded = Future[T]()
    encoded.set_running_or_notify_cancel()
    reply.add_done_callback(lambda done: _encode_into(encoded, done, encode))
    watcher = asyncio.create_task(_cancel_when_client_leaves(request, reply))
    try:
        return await engine.run_into(reply, x, encoded)
    except asyncio.CancelledError:
        reply.cancel()
        raise
    finally:
        watcher.cancel()


def _encode_into(encoded: Future[T], reply: Future[Result], encode: Callable[[Result], T]) -> None:
    try:
        if reply.cancelled():
            raise HTTPException(503, "The request was cancelled before it ran.", RETRY_SOON)
        encoded.set_result(encode(reply.result()))
    except Exception as error:
        encoded.set_exception(error)
    except BaseException as error:  # such as a task's SystemExit, which would end the event loop
        encoded.set_exception(RuntimeError(f"postprocess raised {type(error).__name__}"))


async def _cancel_when_client_leaves(request: Request, reply: FutureReply) -> None:
    await request.receive()  # the body has been read, so the only message left is the disconnect
    reply.cancel()
