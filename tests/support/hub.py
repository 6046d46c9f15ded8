"""A small Hugging Face hub on the loopback interface, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        status, headers, body = (503, {}, b"") if hub.is_down else self.answer(hub)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, hub):
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": hub.commit} for name in hub.files]
            return (200, {}, json.dumps(listing).encode()) if hub.lists_trees else (404, {}, b"")
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            return 200, {}, json.dumps({"id": "owner/m", "sha": hub.commit, "siblings": siblings}).encode()
        repository, revision, name = re.fullmatch(r"/(.*)/resolve/(\w+)/(.+)", self.path).groups()
        commit = revision if len(revision) == 40 else hub.commit
        files = (hub.history | {hub.commit: hub.repositories.get(repository, hub.files)}).get(commit)
        headers = {"X-Repo-Commit": commit}
        if (body := (files or {}).get(name)) is None:
            code = "RevisionNotFound" if files is None else "EntryNotFound"
            return 404, {} if hub.is_mirror else headers | {"X-Error-Code": code}, b""
        status, headers["ETag"] = 200, hashlib.sha1(body).hexdigest()
        if hub.serves_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
            hub.after_download(name)
        return status, headers, body

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """It serves `files` as the newest commit of every repository, except for those in `repositories`."""

    is_mirror = False
    """A mirror's 404 has no error code, so clients note no absences."""
    is_down = False
    lists_trees = False
    serves_ranges = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commit, self.history = {}, "a" * 40, {}
        self.requests, self.sent, self.repositories = [], {}, {}
        self.after_download = lambda name: None

    def push(self, files):
        self.history[self.commit] = self.files
        self.files, self.commit = files, chr(ord(self.commit[0]) + 1) * 40

    def handle_error(self, request, client_address):
        """A client that has read a file's header hangs up."""


@contextmanager
def serving(monkeypatch, folder):
    """Point the client at a hub. hwrt's cache is `folder`/ours, and the shared one `folder`/theirs."""
    with Hub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "theirs" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HWRT_CACHE_DIR", str(folder / "ours"))
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
