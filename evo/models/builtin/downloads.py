"""Downloads the built-in models' published files, and checks each against its SHA-256."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from evo._util.text import public_url
from evo.errors import ModelError
from evo.models import hub

_TIMEOUT_S = 30  # to connect, and for each read
_MAX_WEB_BYTES = 16_000_000  # four times the largest such model


@dataclass(frozen=True)
class HubFile:
    """A file on Hugging Face, pinned by its revision and its checksum."""

    repo: str
    revision: str
    file: str
    sha256: str

    def download(self, folder: Path) -> Path:
        """Return the file from Hugging Face's cache, or else download it into a scratch folder."""
        file = hub.File(self.repo, self.revision, self.file)
        if (path := hub.find_cached(file)) and self._is_intact(path):
            return path
        if not self._is_intact(path := hub.download(file, folder)):
            raise ModelError(
                f"The download of {self.file} from {self.repo} has the wrong checksum, so it was "
                "discarded. Try again, and check any proxy or mirror (HF_ENDPOINT)."
            )
        return path

    def _is_intact(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


@dataclass(frozen=True)
class WebFile:
    """A small ONNX file at a URL, pinned by its checksum."""

    url: str
    sha256: str

    def download(self) -> bytes:
        """Download the file with a progress bar, check it, and return its content."""
        try:
            content = self._read()
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(
                f"Cannot download {public_url(self.url)}: {reason}\n"
                "Check the connection and any proxy (HTTPS_PROXY), or fetch the file another way "
                "and give its path as the model."
            ) from error
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise ModelError(
                f"The download of {self.url} has the wrong checksum, so it was discarded. "
                "Try again, and check any proxy (HTTPS_PROXY) or network sign-in page."
            )
        return content

    def _read(self) -> bytes:
        """Return the response's body, following redirects and giving up at the size limit."""
        import huggingface_hub

        from evo._util.progress import progress_bar

        # The hub's client, so that one set of proxy and offline settings serves every
        # download. It adds no token by itself.
        client = huggingface_hub.get_session()
        name = urlsplit(self.url).path.rpartition("/")[2]
        content = bytearray()
        with (
            progress_bar(f"Downloading {name}") as set_progress,
            client.stream("GET", self.url, follow_redirects=True, timeout=_TIMEOUT_S) as response,
        ):
            if not response.is_success:
                raise ModelError(
                    f"the server answered {response.status_code} {response.reason_phrase}"
                )
            stated_size = int(response.headers.get("Content-Length", 0))
            for chunk in response.iter_bytes():
                content += chunk
                if max(stated_size, len(content)) > _MAX_WEB_BYTES:
                    raise ModelError(
                        f"the answer is over {_MAX_WEB_BYTES // 10**6} MB, so it is not this model"
                    )
                if stated_size:
                    set_progress(response.num_bytes_downloaded / stated_size)
        return bytes(content)
