"""Downloading from the Hugging Face hub only the files that are loaded."""

import fnmatch
import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors

from stages.checkpoint.index import STANDARD
from stages.checkpoint.weight_files import WEIGHTS
from stages.errors import CheckpointError, one_line

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>[^?#]+\.(?:safetensors|ckpt|gguf))"
_FILE_NAMES = (
    rf"(?:https://)?(?:huggingface|hf)\.co/{_REPO}/(?:blob|resolve)/(?P<revision>[^/]+)/{_FILE}.*",
    rf"{_REPO}/{_FILE}",
)


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(_REPO, name)) and not name.endswith(WEIGHTS)


def parse_file(name: str) -> tuple[str, str, str | None] | None:
    """Give the repository, path and revision in `owner/name/file.safetensors`, or in its URL."""
    for pattern in _FILE_NAMES:
        if match := re.fullmatch(pattern, unquote(name)):
            return match["repo"], match["file"], match.groupdict().get("revision")
    return None


class DownloadError(CheckpointError):
    """The hub could not be reached, or it refused."""


@dataclass(frozen=True)
class Snapshot:
    """A commit of a repository, in the hub's cache, which names its folder after the commit."""

    repo: str
    folder: Path
    files: frozenset[str] = field(compare=False, repr=False)
    """These are the paths in the repository. Offline there are none, unless a listing is cached."""

    @classmethod
    def of(cls, repo: str, revision: str | None = None, first: str = STANDARD) -> "Snapshot":
        """Open the repository, and download the file `first` if the repository has it."""
        folder = _download(repo, _resolved(repo, revision), [first])
        try:
            tree = huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)
        except errors.CachedRepoTreeNotFoundError:
            tree = []
        return cls(repo, folder, frozenset(file.path for file in tree))

    @classmethod
    def of_file(cls, repo: str, file: str, revision: str | None) -> "Snapshot":
        snapshot = cls.of(repo, revision, first=file)
        if not (snapshot.folder / file).exists():
            raise CheckpointError(f"{repo} has no file {file}{snapshot.suggest_files()}")
        return snapshot

    def size_of(self, file: str) -> int:
        tree = huggingface_hub.get_cached_repo_tree(self.repo, revision=self.folder.name)
        return next(int(each.size) for each in tree if each.path == file)

    def fetch(self, paths: Iterable[str]) -> None:
        """Download those of these that the repository has and the cache lacks."""
        if missing := [p for p in self.files.intersection(paths) if not (self.folder / p).exists()]:
            _download(self.repo, self.folder.name, missing)

    def fetch_matching(self, pattern: str) -> None:
        self.fetch(fnmatch.filter(self.files, pattern))

    def suggest_files(self) -> str:
        files = sorted(self.files, key=lambda file: (file.count("/"), file))
        names = [
            f"{self.repo}/{file}" for file in files if file.endswith((".safetensors", ".gguf"))
        ]
        return f"; name one of its files, such as {' or '.join(names[:3])}" if names else ""


def _resolved(repo: str, revision: str | None) -> str | None:
    """Resolve it as diffusers does. A download asks for `main`, which may not be the default."""
    try:
        offline = huggingface_hub.is_offline_mode()
        return huggingface_hub.resolve_revision(repo, revision=revision, local_files_only=offline)
    except Exception:
        # The download then takes what is cached, or fails with the cause.
        return revision


def _download(repo: str, revision: str | None, paths: list[str]) -> Path:
    patterns = [glob.escape(path) for path in paths]
    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
        return Path(folder)
    except Exception as error:
        raise DownloadError(_advice(repo, revision, error)) from error


def _advice(repo: str, revision: str | None, error: Exception) -> str:
    # A refusal often comes wrapped in an error that only says what the cache lacks.
    cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    page, token = f"https://huggingface.co/{repo}", huggingface_hub.get_token()
    log_in = "set HF_TOKEN or run `hf auth login`"
    match cause:
        case errors.GatedRepoError() if not token:
            return f"{repo} is gated: accept its terms at {page}, then {log_in}"
        case errors.GatedRepoError() if status == 403:
            return f"{repo} is gated, and your token's account has no access; ask for it at {page}"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}; see {page} for its branches"
        case errors.RepositoryNotFoundError() if not token or status == 404:
            private = "use a token that can read it" if token else log_in
            return (
                f"model {repo!r} not found, here or on the hub; check the name, and for a private "
                f"model {private}"
            )
        case _ if status == 401:
            return f"the hub does not accept your token for {repo}; make a new one, then {log_in}"
        case _ if status == 403:
            return f"your token may not read {repo}; let it read gated repositories in its settings"
    if isinstance(error, OSError) and error.errno:
        return f"{repo} cannot be written to the hub's cache: {one_line(error)}; see HF_HOME"
    return f"model {repo!r} is not a folder here, and the hub did not give it: {one_line(cause)}"
