"""Everything that Evo raises or warns of."""

import inspect
import warnings


class EvoError(Exception):
    """The base of Evo's errors. All of them survive pickling."""


class DescriptorError(EvoError, ValueError):
    """A device or run-mode string is invalid. Prints the text with a caret under the fault."""

    def __init__(
        self, cause: str, text: str = "", position: int = 0, suggestion: str | None = None
    ) -> None:
        super().__init__(cause, text, position, suggestion)
        self.cause = cause
        self.text = text
        self.position = position
        self.suggestion = suggestion

    def __str__(self) -> str:
        lines = [self.cause]
        if self.text:
            indent = " " * len(_visible(self.text[: self.position]))
            lines += [f"    {_visible(self.text)}", f"    {indent}^"]
        if self.suggestion:
            lines.append(f"Did you mean '{self.suggestion}'?")
        return "\n".join(lines)


class FormatError(DescriptorError):
    """A listed device does not support the descriptor's format."""


class ModelError(EvoError):
    """A model cannot be found, read or run as asked."""


class FrameError(EvoError):
    """One input is at fault. The engine and its devices carry on."""


class ConfigError(EvoError):
    """An argument, a config file or a device profile is invalid."""


class DeviceError(EvoError):
    """A device is missing, has failed or has overrun its timeout."""


class EngineClosedError(EvoError):
    """The engine was closed before it could take or finish this frame."""


class EvoWarning(UserWarning):
    """The base of Evo's warnings."""


class SimulatedDeviceWarning(EvoWarning):
    """A device that this machine lacks is being simulated."""


def warn(message: str, category: type[Warning] = EvoWarning) -> None:
    """Warn, pointing at the nearest line outside Evo."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "evo":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _visible(text: str) -> str:
    """Escape whatever would be invisible, or would push the caret out of line."""
    return "".join(char if " " <= char <= "~" else ascii(char)[1:-1] for char in text)
