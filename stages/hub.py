"""Downloading from the Hugging Face hub only the files that are loaded."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors

from stages.errors import CheckpointError, one_line
from stages.weight_files import WEIGHTS, choose_weights

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>[^?#]+\.(?:safetensors|ckpt|gguf))"
_FILE_NAMES = (
    rf"(?:https://)?(?:huggingface|hf)\.co/{_REPO}/(?:blob|resolve)/(?P<revision>[^/]+)/{_FILE}.*",
    rf"{_REPO}/{_FILE}",
)


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(_REPO, name)) and not name.endswith(WEIGHTS)


def parse_file(name: str) -> tuple[str, str, str | None] | None:
    """The repository, path and revision in `owner/name/file.safetensors`, or in its address."""
    for pattern in _FILE_NAMES:
        if match := re.fullmatch(pattern, unquote(name)):
            return match["repo"], match["file"], match.groupdict().get("revision")
    return None


@dataclass(frozen=True)
class Snapshot:
    """A commit of a repository, in the hub's cache, which names its folder after the commit."""

    repo: str
    folder: Path

    @classmethod
    def of(cls, repo: str, revision: str | None = None) -> "Snapshot":
        """With its configs and its code, which tell what else is needed."""
        return cls(repo, _download(repo, revision, ["*.json", "*.py"]))

    @classmethod
    def of_file(cls, repo: str, file: str, revision: str | None) -> "Snapshot":
        snapshot = cls(repo, _download(repo, revision, [glob.escape(file)]))
        if not (snapshot.folder / file).exists():
            raise CheckpointError(f"{repo} has no file {file}{snapshot.suggest_files()}")
        return snapshot

    def add(self, subfolders: Mapping[str, str | None]) -> None:
        """Download these subfolders, each with one set of weights, by the variant asked for."""
        files, wanted = self._files(), []
        for subfolder, variant in subfolders.items():
            inside = [file for file in files if file.parent == PurePosixPath(subfolder)]
            wanted += [file for file in inside if file.suffix not in WEIGHTS]
            wanted += choose_weights(inside, variant)
        if missing := [str(file) for file in wanted if not (self.folder / file).exists()]:
            _download(self.repo, self.folder.name, [glob.escape(file) for file in missing])

    def suggest_files(self) -> str:
        files = sorted(self._files(), key=lambda file: len(file.parts))
        names = [f"{self.repo}/{file}" for file in files if file.suffix == ".safetensors"]
        return f"; name one of its files, such as {' or '.join(names[:3])}" if names else ""

    def _files(self) -> list[PurePosixPath]:
        try:
            tree = huggingface_hub.get_cached_repo_tree(self.repo, revision=self.folder.name)
        except errors.CachedRepoTreeNotFoundError:
            # Offline, with a cache that has no listing: what it holds has to do.
            return []
        return [PurePosixPath(file.path) for file in tree]


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
        )
    except Exception as error:
        raise CheckpointError(_advice(repo, revision, error)) from error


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
    return f"model {repo!r} is not a folder here, and the hub did not give it: {one_line(cause)}"
