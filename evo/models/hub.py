"""Downloads models from Hugging Face."""

import re
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from evo.errors import ModelError
from evo.models import cache, hugging_face, other_formats

_REFERENCE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*))?/(.+)")


def download(repo: str, revision: str, file: str, folder: Path) -> Path:
    """Fetch one file into `folder`, atomically and with a progress bar."""
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.hf_hub_download(repo, file, revision=revision, local_dir=folder)
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot download {file} from {repo} on Hugging Face: {reason}\n"
            "Check the name and the connection; a private repository needs HF_TOKEN."
        ) from error


def fetch(reference: str, lease: cache.Lease) -> Path:
    """Download hf://owner/repo[@revision]/file.onnx with its external data, and return its path.

    A cached file is never checked for updates, so it does not change under a deployment.
    """
    repo, revision, name = _parse(reference)
    if advice := other_formats.advice_by_name(reference):
        raise ModelError(advice)

    def build(folder: Path) -> None:
        from evo.graph import onnx_files

        path = download(repo, revision, name, folder / "files")
        for location in onnx_files.external_files(onnx_files.read(path), path):
            download(repo, revision, str(PurePosixPath(name).parent / location), folder / "files")

    return cache.entry("hub", cache.key_of(repo, revision, name), build, lease) / "files" / name


def fetch_configs(reference: str, lease: cache.Lease) -> Path:
    """Download the JSON files that describe a model, and return its own place among them.

    That a repository lacks them is cached too, so that the model then opens offline.
    """
    repo, revision, name = _parse(reference)

    def build(folder: Path) -> None:
        (folder / "files").mkdir()
        for file in hugging_face.CONFIG, hugging_face.PREPROCESSOR:
            for place in hugging_face.folders_of(PurePosixPath(name)):
                try:
                    download(repo, revision, str(place / file), folder / "files")
                    break
                except ModelError as error:
                    if not _is_not_found(error):
                        raise

    key = cache.key_of(repo, revision, name, "configs")
    return cache.entry("hub", key, build, lease) / "files" / name


def _is_not_found(error: BaseException | None) -> bool:
    """Whether an HTTP 404 caused an error. The hub's client wraps a mirror's in other errors."""
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
            return True
        error = error.__cause__
    return False


def _parse(reference: str) -> tuple[str, str, str]:
    """Split an hf:// reference into its repository, revision and file."""
    match = _REFERENCE.fullmatch(reference)
    if not match or ".." in re.split(r"[/\\]", match[3]) or match[3].startswith("/"):
        raise ModelError(f"{reference} is not of the form hf://owner/repo/file.onnx.")
    return match[1], match[2] or "main", match[3]
