"""A stand-in for the Hugging Face hub on loopback, which can be told to fail."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub:
    """It serves `files` as the model and as the dataset `owner/name`."""

    def __init__(self):
        self.files, self.commit, self.requests = {}, COMMIT, []
        self.fail = lambda request: None
        """Gives the status with which a request, such as `GET /api/...`, is to fail."""

    def downloads(self):
        found = (re.fullmatch(r"GET .*/resolve/\w+/(.*)", request) for request in self.requests)
        return {match[1] for match in found if match}

    def answer(self, method, path, body):
        self.requests.append(f"{method} {path}")
        if status := self.fail(f"{method} {path}"):
            return status, {}, b""
        missing = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit}, b""
        if "/owner/name" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if match := re.search(r"/resolve/\w+/(.*)", path):
            if (content := self.files.get(match[1])) is None:
                return missing
            return 200, {"ETag": _oid(content), "X-Repo-Commit": self.commit}, content
        if match := re.search(r"/tree/\w+/?(.*)", path):
            return missing if match[1] else (200, {}, self._entries(self.files))
        if "/paths-info/" in path:
            return 200, {}, self._entries(name for name in self.files if name in unquote(body))
        siblings = [{"rfilename": name} for name in self.files]
        info = {"id": "owner/name", "sha": self.commit, "siblings": siblings}
        return 200, {}, json.dumps(info).encode()

    def _entries(self, names):
        files = {name: self.files[name] for name in names}
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
            for name, content in files.items()
        ]
        return json.dumps(entries).encode()


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serve_hub(monkeypatch, folder):
    """Point the hub's clients at a new stand-in, with empty caches and no waits."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, hf_api
    from huggingface_hub.utils import _http

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            path = unquote(urlsplit(self.path).path)
            status, headers, content = hub.answer(self.command, path, body)
            if status == 200 and (span := re.findall(r"\d+", self.headers.get("Range", ""))):
                status, content = (
                    206,
                    content[int(span[0]) : int(span[1]) + 1 if span[1:] else None],
                )
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for owner, name, value in [
        (constants, "ENDPOINT", address),
        (
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        ),
        (constants, "HF_HUB_CACHE", str(folder / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (hf_api.api, "endpoint", address),
        (datasets.config, "HF_ENDPOINT", address),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_DATASETS_CACHE", str(folder / "datasets")),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
        (_http.time, "sleep", lambda seconds: None),
    ]:
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setenv("TREADLE_CACHE", str(folder / "treadle"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    HfFileSystem.clear_instance_cache()
    try:
        yield hub
    finally:
        server.shutdown()
        server.server_close()
        HfFileSystem.clear_instance_cache()
