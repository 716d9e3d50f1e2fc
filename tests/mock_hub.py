"""As much of the Hugging Face hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

MEMBER, OUTSIDER = "hf_member", "hf_outsider"
"""Tokens. Only the first has been given access to the gated repositories."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.gated = set()
        self.downloads = []

    def publish(self, repo, folder):
        """Commit the folder's files to `main`, which is the default branch."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _hash(b"".join(files.values()))
        revisions = dict.fromkeys((None, "main", commit), (commit, files))
        self.commits.setdefault(repo, {}).update(revisions)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        repo, route, revision, name = re.fullmatch(pattern, path).groups()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", MEMBER, OUTSIDER):
            return self._send(
                401, {"X-Error-Message": "Invalid credentials in Authorization header"}
            )
        if repo not in self.server.commits:
            return self._send(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        if revision not in self.server.commits[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.commits[repo][revision]
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in files.items()
            ]
            return self._send(200, {}, json.dumps(tree).encode())
        if route != "resolve":
            about = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, {}, json.dumps(about).encode())
        # A gated repository shows its list of files to anybody.
        if repo in self.server.gated and token != MEMBER:
            return self._send(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.downloads.append(f"{repo}/{name}")
        return self._send(200, {"X-Repo-Commit": commit, "ETag": _hash(files[name])}, files[name])

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def mock_hub(home, monkeypatch):
    """Point this process and its children at a new hub, with an empty cache and no token."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        # Diffusers calls through this client, which read the address when it was imported.
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", url)
        for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setattr(constants, name, str(home / name.lower()))
            monkeypatch.setenv(name, str(home / name.lower()))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        try:
            yield hub
        finally:
            hub.shutdown()
