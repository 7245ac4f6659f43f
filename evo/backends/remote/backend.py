"""The backend of a remote device: it sends each frame's tensors to a server."""

import contextlib
import weakref
from http import HTTPStatus

from evo._util.documents import error_context
from evo._util.tensors import Tensors
from evo._util.wire_tensors import DATATYPES
from evo.backends.arithmetic import Arithmetic
from evo.backends.onnxruntime.options import run_options
from evo.backends.onnxruntime.sessions import sessions_for
from evo.backends.protocols import Backend, Call, Runner
from evo.backends.remote import messages, session
from evo.backends.remote.client import Server
from evo.backends.remote.dialect import Dialect
from evo.backends.remote.session import Session, StatusError, is_down
from evo.backends.remote.settings import PRECISION, Remote
from evo.errors import DeviceError, FrameError, ModelError
from evo.models.model import Model

# Servers use each of these both for a bad frame and for faults of their own.
_AMBIGUOUS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.INTERNAL_SERVER_ERROR,
)


class RemoteBackend(Backend):
    """Runs a model that a server already has. Nothing is uploaded."""

    def __init__(self, name: str, remote: Remote) -> None:
        self._name, self._remote = name, remote

    def load(self, model: Model, format: str) -> Runner:
        for spec in *model.inputs, *model.outputs:
            if spec.dtype not in DATATYPES or spec.dtype.kind == "O":
                raise ModelError(
                    f"{self._name} cannot carry the tensor {spec}: a remote device takes only "
                    "numbers and booleans of 8 bits or more. Take it out of the list."
                )
        with error_context(self._name):
            return RemoteRunner(self._name, Server(self._remote), model)

    def ping(self) -> None:
        """Ask the server for its model's metadata. Raises DeviceError or ConfigError."""
        with contextlib.closing(Server(self._remote)) as server:
            check = Session(server)
            with check.requests.stopped_after(session.CHECK_TIMEOUT_S):
                check.model_metadata()


class RemoteRunner(Runner):
    """A server's model, which is compared with the local one at first and after each failure."""

    precision = PRECISION

    def __init__(self, name: str, server: Server, model: Model) -> None:
        self.server, self.model, self._name = server, model, name
        self.dialect: Dialect | None = None  # None until the server has been checked
        weakref.finalize(self, server.close)

    def prepare(self, units: int, streams: int) -> None:
        """Check the server. Wrong settings are an error, but a server that is down is not."""
        check = Session(self.server)
        try:
            with check.requests.stopped_after(session.CHECK_TIMEOUT_S):
                dialect = self.verify(check)
        except DeviceError as error:
            if not is_down(error):
                raise DeviceError(f"{self._name}: {error}.") from None
            self.outage = str(error)
            self.notes = (f"At opening, {error}. It is checked and used once it answers.",)
        else:
            self.outage = ""
            proviso = "" if dialect.takes_binary else ", or as JSON if it refuses them"
            self.notes = (f"Frames go to {self.server.shown_url} as binary tensors{proviso}.",)

    def verify(self, check: Session) -> Dialect:
        """Compare the server's model with the local one, and learn how to write requests."""
        self.dialect = None
        metadata = check.model_metadata()
        mismatch = messages.find_mismatch(metadata, self.model, self.server.quote)
        if mismatch:
            raise ModelError(
                f"{self._name}'s model at {self.server.shown_url} is not {self.model.path.name}: "
                f"{mismatch}. Serve the same model on both machines."
            )
        padded_inputs = messages.padded_inputs(metadata, self.model)
        self.dialect = dialect = Dialect(check.offers_binary(), padded_inputs)
        return dialect

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        return _RemoteCall(self, feed, timeout)


class _RemoteCall(Call):
    def __init__(self, runner: RemoteRunner, feed: Tensors, timeout: float) -> None:
        self._runner, self._feed = runner, feed
        self._session = Session(runner.server, min(timeout / 2, session.MAX_BUSY_WAIT_S))
        self._cpu_options = run_options()

    def run(self) -> Tensors:
        runner = self._runner
        dialect = runner.dialect or runner.verify(self._session)
        try:
            return self._session.infer(runner.model, self._feed, dialect)
        except DeviceError as error:
            runner.dialect = None  # the server may come back with another model
            if isinstance(error, StatusError):
                self._check_frame(error)
            raise

    def stop(self) -> None:
        self._cpu_options.terminate = True
        self._session.requests.stop()

    def _check_frame(self, error: StatusError) -> None:
        """Raise FrameError if it is the frame's fault that the server refused it."""
        model = self._runner.model
        has_one_size = model.image_input or all(spec.static for spec in model.inputs)
        if error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and not has_one_size:
            # Probes have the failed frame's size, so the device would be set aside for ever.
            raise FrameError(f"{error}.") from None
        if error.status in _AMBIGUOUS:
            # A failure of the CPU's own says nothing of the frame, and must not hide the server's.
            with contextlib.suppress(DeviceError, ModelError, MemoryError):
                sessions_for(model, Arithmetic()).run(self._feed, 1, self._cpu_options)
