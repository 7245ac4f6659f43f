"""Downloads models from Hugging Face, into huggingface_hub's own cache.

A model's data and JSON files come from the commit that its .onnx file came from. Evo's cache
records where they are, so that later openings neither ask the hub nor follow a branch that moves.
"""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from evo import cache
from evo.errors import ModelError
from evo.models import other_formats
from evo.models.formats import hugging_face

# As in Hugging Face's own hf:// paths, only these revisions keep their slashes unencoded.
_SPECIAL_REVISION = r"refs/pr/[0-9]+|refs/convert/[\w.-]+"
_REFERENCE = re.compile(
    rf"hf://(\w[\w.-]*/\w[\w.-]*)(?:@({_SPECIAL_REVISION}|[\w%][\w.%-]*))?/(.+)"
)
_PROBE_TIMEOUT_S = 10
_PAUSE_S = 300  # after a probe has timed out, before the hub is probed again

_silent_until: dict[str, float] = {}  # for each hub's address


class File(NamedTuple):
    """A file in one revision of a repository."""

    repo: str
    revision: str
    name: str


def fetch(reference: str, lease: cache.Lease) -> Path:
    """Return the path of hf://owner/repo[@revision]/file.onnx, with its external data beside it."""
    file = _parse(reference)
    if advice := other_formats.advice(reference):
        raise ModelError(advice)

    def download_model() -> list[Path]:
        from evo.graph import onnx_files

        cached = find_cached(file)
        outage = _probe(file) if cached else None
        path = cached if cached and outage else download(file)
        paths, commit = [path], _commit_of(path, file) or file.revision
        for location in onnx_files.external_files(onnx_files.read(path), path):
            data = File(file.repo, commit, str(PurePosixPath(file.name).parent / location))
            if outage and not find_cached(data):
                raise _download_error(data, outage)
            paths.append(download(data))
        return paths

    return _in_own_cache(reference, lease) or _once(cache.digest(file), download_model)[0]


def fetch_json(reference: str, model: Path, lease: cache.Lease) -> tuple[list[Path], str | None]:
    """Return the folders, nearest first, with the JSON files of the model that `fetch` gave.

    If the hub cannot say which files there are, the second result is the reason, and the folders
    hold those that happen to be cached.
    """
    if place := _in_own_cache(reference, lease, "configs"):
        return hugging_face.folders_of(place), None
    file = _parse(reference)
    commit = _commit_of(model, file)
    if commit is None:
        return [], "Its commit is not known; `evo cache --clear` has it downloaded again"
    file = file._replace(revision=commit)
    places = hugging_face.folders_of(PurePosixPath(file.name))
    wanted = [file._replace(name=str(to / name)) for to in places for name in hugging_face.FILES]

    def download_json() -> list[Path]:
        if error := _probe(file):  # after which a 404 can only mean that the file is absent
            raise _download_error(wanted[0], error)
        return [path for each in wanted if (path := _download_if_present(each))]

    try:
        paths, failure = _once(cache.digest(wanted), download_json), None
    except ModelError as error:
        paths = [path for each in wanted if (path := find_cached(each))]
        failure = str(error).partition("\n")[0].rstrip(".")
    return list(dict.fromkeys(path.parent for path in paths)), failure


def download(file: File, folder: Path | None = None) -> Path:
    """Download a file into Hugging Face's cache, or into `folder`, and return its path."""
    import huggingface_hub

    with _reporting_failure(file):
        path = huggingface_hub.hf_hub_download(
            file.repo, file.name, revision=file.revision, local_dir=folder
        )
    return Path(path).absolute()


def find_cached(file: File) -> Path | None:
    """Return a file's path if Hugging Face's cache has it."""
    import huggingface_hub

    with _reporting_failure(file):
        path = huggingface_hub.try_to_load_from_cache(file.repo, file.name, revision=file.revision)
    return Path(path).absolute() if isinstance(path, str) else None


def _parse(reference: str) -> File:
    if match := _REFERENCE.fullmatch(reference):
        file = File(match[1], unquote(match[2] or "main"), match[3])
        if not any(part in ("", "..") for part in re.split(r"[/\\]", "/".join(file))):
            return file._replace(name=str(PurePosixPath(file.name)))
    raise ModelError(
        f"{reference} is not of the form hf://owner/repo/file.onnx or "
        "hf://owner/repo@revision/file.onnx."
    )


def _once(key: str, download_all: Callable[[], list[Path]]) -> list[Path]:
    """Return the files that were downloaded under a key, or download them if any is gone."""
    with contextlib.suppress(TypeError, ValueError):  # no record, or a damaged one
        paths = [Path(name) for name in json.loads(cache.read_record(key) or "")]
        if all(path.is_file() for path in paths):
            return paths
    paths = download_all()
    cache.write_record(key, json.dumps(list(map(str, paths))))
    return paths


def _in_own_cache(reference: str, lease: cache.Lease, *suffix: str) -> Path | None:
    """Return the model's place in the entry in which an earlier release of Evo stored its files."""
    owner, repo, name = reference.removeprefix("hf://").split("/", 2)
    repo, _, revision = repo.partition("@")
    key = cache.digest(f"{owner}/{repo}", unquote(revision or "main"), name, *suffix)
    folder = cache.find("hub", key, lease)
    return folder / "files" / name if folder else None


def _commit_of(model: Path, file: File) -> str | None:
    """Return the commit that a model is from, in Hugging Face's cache or in Evo's."""
    folder = model.parents[len(PurePosixPath(file.name).parts) - 1]
    if folder.parent.name == "snapshots":
        return folder.name
    note = folder / ".cache/huggingface/download" / f"{file.name}.metadata"
    if note.is_file():
        return note.read_text().partition("\n")[0]
    source = find_cached(file)  # from which it was copied
    is_same = source and cache.checksum(source) == cache.checksum(model)
    return _commit_of(source, file) if source and is_same else None


def _probe(file: File) -> Exception | None:
    """Ask the hub once for a file, and return any error. A download would retry for long."""
    import huggingface_hub

    address, started = huggingface_hub.constants.ENDPOINT, time.monotonic()
    if started < _silent_until.get(address, 0):
        return TimeoutError("the hub did not answer a moment ago")
    try:
        url = huggingface_hub.hf_hub_url(file.repo, file.name, revision=file.revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_S)
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        if time.monotonic() - started > _PROBE_TIMEOUT_S / 2:
            _silent_until[address] = time.monotonic() + _PAUSE_S
        return error
    return None


def _download_if_present(file: File) -> Path | None:
    try:
        return download(file)
    except ModelError as error:
        cause: BaseException | None = error
        while cause := cause and cause.__cause__:  # the client wraps a mirror's 404 in other errors
            if getattr(getattr(cause, "response", None), "status_code", 0) == HTTPStatus.NOT_FOUND:
                return None
        raise


@contextlib.contextmanager
def _reporting_failure(file: File) -> Iterator[None]:
    """Turn any error of the hub's client into a ModelError."""
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise _download_error(file, error) from error


def _download_error(file: File, error: Exception) -> ModelError:
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return ModelError(
        f"Cannot download {file.name} from {file.repo} on Hugging Face: {reason}\n"
        "Check the name and the connection. A private repository needs HF_TOKEN, and the download "
        "needs a folder that can be written to, which HF_HOME names."
    )
