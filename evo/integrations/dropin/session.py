"""`evo.InferenceSession`."""

import contextlib
import ctypes
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxruntime.capi import onnxruntime_inference_collection as original

from evo.integrations.dropin import eligibility
from evo.integrations.dropin.usage import Usage, usage_of

if TYPE_CHECKING:
    from evo.integrations.dropin.accelerator import Accelerator

format = "FP32"
"""Of the sessions that open from now on. `accelerate` sets it."""


class InferenceSession(original.InferenceSession):  # type: ignore[misc]
    """onnxruntime's InferenceSession, except that `run` uses compiled code once there is some.

    An input size that keeps coming is compiled in the background, checked, timed and cached.
    Everything else is onnxruntime's own, errors included.
    """

    # These names must not meet those of onnxruntime's class, nor of a subclass.
    __accelerator: "Accelerator | None" = None
    __usage = Usage()

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        opened = _status(path_or_bytes)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self.__attach(opened)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Open the model again, for other providers."""
        self.__accelerator, opened = None, _status(self._model_path)
        super().set_providers(providers, provider_options)
        self.__attach(opened)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """Return the named outputs, or all of them, as new arrays."""
        self.__usage.calls += 1
        if accelerator := self.__accelerator:
            return accelerator.run(super().run, output_names, input_feed, run_options)
        return super().run(output_names, input_feed, run_options)

    def __attach(self, opened: os.stat_result | None) -> None:
        """Set up the compiled side, or note why there is none. `opened` is the file's status."""
        self.__accelerator = None
        _sessions[id(self)] = self
        path = os.fsdecode(self._model_path or "")
        name = Path(path).name if path else f"A model of {len(self._model_bytes):,} bytes"
        self.__usage = usage = usage_of(name, path)
        try:
            usage.reason = eligibility.objection_to_session(self) or self.__accelerate(opened) or ""
        except Exception as error:  # the session works without it
            usage.reason = f"Evo cannot use it. {error}"

    def __accelerate(self, opened: os.stat_result | None) -> str | None:
        """Make the accelerator, or return an objection. Only this imports the rest of Evo."""
        from evo.integrations.dropin.accelerator import Accelerator
        from evo.integrations.dropin.model_files import ModelFiles

        model = Path(os.fsdecode(self._model_path)) if self._model_path else self._model_bytes
        files = ModelFiles(model, opened)
        objection = eligibility.objection_to_model(files.outline, format)
        if not objection and (options := self._sess_options_initial):
            objection = eligibility.objection_to_options(options, files.outline)
        if not objection:
            self.__accelerator = Accelerator(self, files, format, self.__usage)
        return objection


def _status(model: Any) -> os.stat_result | None:
    if isinstance(model, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError, TypeError):  # onnxruntime says what is wrong
            return Path(model).stat()
    return None


_sessions = weakref.WeakValueDictionary[int, InferenceSession]()  # a subclass may have no hash


def _leak_inherited_sessions() -> None:
    """Keep a forked child from destroying a session, which waits for threads that it lacks."""
    inherited = [vars(session).get("_sess") for session in _sessions.values()]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)
