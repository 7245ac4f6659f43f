"""A request: one frame, from its admission to its result, its error or its cancellation."""

import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from evo._util.tensors import Tensors
from evo.scheduling.reply import Reply

if TYPE_CHECKING:
    from evo.scheduling.bindings import DeviceBinding, EngineQueue
    from evo.scheduling.window import Window

Status = Literal["completed", "failed", "cancelled"]


@dataclass(eq=False, slots=True)
class Request:
    """One frame. One thread owns it at a time, and the scheduler's lock does while it is queued."""

    engine: "EngineQueue"

    # Set by the executor.
    reply: Reply | None = None  # None on the caller's thread
    window: "Window | None" = None  # the bound that it counts against
    index: int | None = None  # within its map
    has_own_callbacks: bool = False  # only Evo adds done-callbacks to its future
    frees_room: bool = False  # whether finishing frees its room, or only being read does
    input: Any = None  # as far as preprocessing has got with it
    is_encoded: bool = False  # whether it came as a file, and has asked for room to be decoded
    received_at: float = 0.0
    preprocess_seconds: float = 0.0
    admitted: bool = False
    status: Status | None = None  # once it has finished

    # How the scheduler says that it has ended: by waking a caller, or by a call on a worker.
    waiter: "queue.SimpleQueue[None] | None" = None
    on_end: Callable[["Request"], None] | None = None
    completes_in_place: bool = False  # the CPU's worker calls `on_end` before its next call

    # Set by the scheduler. When it has ended, there are `outputs` or an `error`.
    feed: Tensors = field(default_factory=dict)
    pinned: "DeviceBinding | None" = None  # the only device that may run it next
    is_probe: bool = False
    runs_alone: bool = False  # since a batch that held it has failed
    failures: dict["DeviceBinding", str] = field(default_factory=dict)
    queued_at: float = 0.0
    outputs: Tensors | None = None
    error: BaseException | None = None
    answered_by: "DeviceBinding | None" = None
    backend: str = ""  # that answered it, or each that did for a split model
    inference_seconds: float = 0.0
    modelled_seconds: float | None = None

    @property
    def cancelled(self) -> bool:
        """Whether its reply was cancelled before a device started it."""
        return self.reply is not None and self.reply.cancel_requested

    def may_use(self, binding: "DeviceBinding") -> bool:
        if self.is_probe:
            return binding is self.pinned
        usable = not binding.set_aside and binding not in self.failures
        return usable and self.pinned in (None, binding)

    def call_on_end(self) -> None:
        """Call `on_end`, only once however often this is asked."""
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(self)
