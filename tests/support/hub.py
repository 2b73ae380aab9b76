"""A stand-in model hub on loopback, for the real hub client. It serves one gated model and counts downloads."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "org/tiny"
TOKEN = "hf_test"
WEIGHTS = "model.safetensors"
_COMMIT = "c" * 40


def read_files(folder):
    """Returns a repository's files, by their paths in it."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = read_files(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.announced = _COMMIT
        """The commit in the model's summary. A caching mirror's summary can be of another age than its files."""
        self.lists = True
        """Whether it answers requests for the file tree."""
        self.asked = []
        """The names of the files in HEAD requests."""
        self.sent = []
        """The names of the files in GET requests."""
        self.flowing = threading.Event()
        """The weights wait for this."""
        self.outages = []
        """The statuses with which it answers its next requests for the model's summary."""
        self.file_outages = []
        """The statuses with which it answers its next GET requests for the weights."""
        self.commit = _COMMIT
        """The commit whose files it serves."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def environment(self, cache):
        """The variables that point a new process's hub client at this hub."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(cache)}

    def assert_each_file_was_sent_once(self):
        assert Counter(self.sent) == dict.fromkeys(self.files, 1)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2] or path.rpartition("/")[2]
        if f"/{MODEL}/" not in path:
            self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and hub.outages:
            self._reply(hub.outages.pop(0))
        elif (self.command, name) == ("GET", WEIGHTS) and hub.file_outages:
            self._reply(hub.file_outages.pop(0))
        elif "/revision/" in path:
            siblings = [{"rfilename": name} for name in hub.files]
            self._reply(200, json.dumps({"id": MODEL, "sha": hub.announced, "siblings": siblings}).encode())
        elif "/tree/" in path and (name != hub.commit or not hub.lists):
            self._reply(404)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(data), "oid": _oid(data)} for n, data in hub.files.items()]
            self._reply(200, json.dumps(tree).encode())
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif name not in hub.files:
            self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        else:
            (hub.sent if self.command == "GET" else hub.asked).append(name)
            if (self.command, name) == ("GET", WEIGHTS):
                hub.flowing.wait()
            self._reply(200, hub.files[name], {"X-Repo-Commit": hub.commit, "ETag": f'"{_oid(hub.files[name])}"'})

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
