"""Downloads models from Hugging Face.

Downloads are kept in Evo's cache, as plain files. While the hub is unavailable, what Evo's cache
lacks is taken from Hugging Face's own cache, which other programs fill and Evo only reads.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from evo import cache
from evo.errors import ModelError
from evo.models import other_formats
from evo.models.formats import hugging_face

_REFERENCE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@([\w%][\w.%-]*))?/(.+)")
# What follows "refs/" in the only revisions whose slashes need no percent-encoding.
_SPECIAL_REF = re.compile(r"(pr/[0-9]+|convert/[\w.-]+)/(.+)")


class HubUnavailableError(ModelError):
    """A file is in no cache, and the hub is switched off, out of reach or failing."""


@dataclass(frozen=True)
class _File:
    """A file in one revision of a repository."""

    repo: str
    revision: str
    name: str


def download(repo: str, revision: str, file: str, folder: Path) -> Path:
    """Fetch one file into `folder`, and return its path."""
    wanted = _File(repo, revision, file)
    return _save(wanted, folder, _snapshot_if_unavailable(wanted))


def fetch(reference: str, lease: cache.Lease) -> Path:
    """Download hf://owner/repo[@revision]/file.onnx with its external data, and return its path.

    A cached file is never checked for updates, so it does not change under a deployment.
    """
    stated = _parse(reference)
    if advice := other_formats.advice_by_name(reference):
        raise ModelError(advice)
    is_new = False

    def build(folder: Path) -> None:
        from evo.graph import onnx_files

        nonlocal is_new
        is_new = True
        model, files = _resolve_special_ref(stated, folder / "files")
        # One source serves all the files, since the snapshot may be older than the hub's revision.
        snapshot = _snapshot_if_unavailable(model)
        path = _save(model, files, snapshot)
        for location in onnx_files.external_files(onnx_files.read(path), path):
            name = str(PurePosixPath(model.name).parent / location)
            _save(replace(model, name=name), files, snapshot)

    key = cache.digest(stated.repo, stated.revision, stated.name)
    path = cache.entry("hub", key, build, lease) / "files" / stated.name
    if is_new:
        # Fetched now, these match the model and serve offline. Whoever needs them gets the error.
        with contextlib.suppress(ModelError):
            fetch_configs(reference, lease)
    return path


def fetch_configs(reference: str, lease: cache.Lease) -> Path:
    """Download the JSON files that describe a model, and return its own place among them.

    That a repository lacks them is cached too, so that the model then opens offline.
    """
    stated = _parse(reference)

    def build(folder: Path) -> None:
        model, files = _resolve_special_ref(stated, folder / "files")
        files.mkdir(parents=True)
        error = _probe(model)
        if error and _is_unavailable(error):  # the client would retry for half a minute
            raise _download_error(replace(model, name=hugging_face.CONFIG), error)
        for file in hugging_face.CONFIG, hugging_face.PREPROCESSOR:
            for place in hugging_face.folders_of(PurePosixPath(model.name)):
                try:
                    _save(replace(model, name=str(place / file)), files, None)
                    break
                except ModelError as missing:
                    if _status_of(missing) != HTTPStatus.NOT_FOUND:
                        raise

    key = cache.digest(stated.repo, stated.revision, stated.name, "configs")
    try:
        return cache.entry("hub", key, build, lease) / "files" / stated.name
    except HubUnavailableError:
        # They are read in place: a snapshot may lack some, and a copy would lack them for ever.
        model = _as_special_ref(stated) or stated
        for place in hugging_face.folders_of(PurePosixPath(model.name)):
            snapshot = _find_snapshot(replace(model, name=str(place / hugging_face.CONFIG)))
            if snapshot:
                return snapshot / model.name
        raise


def _parse(reference: str) -> _File:
    """Split an hf:// reference. Its revision ends at the first slash, and is percent-decoded."""
    match = _REFERENCE.fullmatch(reference)
    if match:
        file = _File(match[1], unquote(match[2] or "main"), match[3])
        if _stays_inside(file.revision) and _stays_inside(file.name):
            return file
    raise ModelError(
        f"{reference} is not of the form hf://owner/repo/file.onnx or "
        "hf://owner/repo@revision/file.onnx."
    )


def _stays_inside(name: str) -> bool:
    """Whether a name, joined to a folder, names something inside it."""
    return not name.startswith("/") and ".." not in re.split(r"[/\\]", name)


def _as_special_ref(stated: _File) -> _File | None:
    """Read @refs/pr/1/m.onnx as the file m.onnx in refs/pr/1. Other references give None."""
    match = _SPECIAL_REF.fullmatch(stated.name) if stated.revision == "refs" else None
    return _File(stated.repo, f"refs/{match[1]}", match[2]) if match else None


def _resolve_special_ref(stated: _File, folder: Path) -> tuple[_File, Path]:
    """Return the file that is meant, and where to save it so that it is `folder / stated.name`.

    A branch named "refs" that has such a file comes before the special revision.
    """
    special = _as_special_ref(stated)
    if special is None or _probe(stated) is None:
        return stated, folder
    return special, folder / special.revision.removeprefix("refs/")


def _save(file: _File, folder: Path, snapshot: Path | None) -> Path:
    """Copy a file from a snapshot into `folder`, or without one, download it there."""
    import huggingface_hub

    if snapshot is None:
        with _reporting_failure(file):
            return Path(
                huggingface_hub.hf_hub_download(
                    file.repo, file.name, revision=file.revision, local_dir=folder
                )
            )
    if not (snapshot / file.name).is_file():
        raise HubUnavailableError(
            f"Cannot download {file.name} from {file.repo} on Hugging Face: the hub is "
            f"unavailable, and the copy in {snapshot} lacks this file. Open the model once online."
        )
    (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(snapshot / file.name, folder / file.name)


def _snapshot_if_unavailable(file: _File) -> Path | None:
    """Return the snapshot that holds a file, but only if the hub cannot give the current one."""
    snapshot = _find_snapshot(file)
    return snapshot if snapshot and _is_unavailable(_probe(file)) else None


def _find_snapshot(file: _File) -> Path | None:
    """Return the revision's folder in Hugging Face's own cache, if that holds the file."""
    import huggingface_hub

    with _reporting_failure(file):
        path = huggingface_hub.try_to_load_from_cache(file.repo, file.name, revision=file.revision)
    if not isinstance(path, str):
        return None
    return Path(path).parents[len(PurePosixPath(file.name).parts) - 1]


def _probe(file: _File) -> Exception | None:
    """Ask the hub once whether it has a file, and return the error if there is one."""
    import huggingface_hub

    try:
        url = huggingface_hub.hf_hub_url(file.repo, file.name, revision=file.revision)
        huggingface_hub.get_hf_file_metadata(url)
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        return error
    return None


def _is_unavailable(error: Exception | None) -> bool:
    """Whether an error means that the hub gave no answer about the file, not even a refusal."""
    if error is None:
        return False
    status = _status_of(error)
    is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return status is None or is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status that caused an error. The client wraps a mirror's in other errors."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is not None:
            return int(status)
        error = error.__cause__
    return None


@contextlib.contextmanager
def _reporting_failure(file: _File) -> Iterator[None]:
    """Turn any error of the hub's client into a ModelError."""
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise _download_error(file, error) from error


def _download_error(file: _File, error: Exception) -> ModelError:
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    kind = HubUnavailableError if _is_unavailable(error) else ModelError
    return kind(
        f"Cannot download {file.name} from {file.repo} on Hugging Face: {reason}\n"
        "Check the name and the connection; a private repository needs HF_TOKEN."
    )
