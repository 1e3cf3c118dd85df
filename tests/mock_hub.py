"""A Hub on loopback, with the calls that surefit makes through huggingface_hub, to download and to upload."""

import base64
import hashlib
import json
import os
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import huggingface_hub
from huggingface_hub.utils import _http

NAME = "someone/model"


class Hub(ThreadingHTTPServer):
    """`faults` maps a pattern of paths to a status, its code and any message, or to "cut" for half a file."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.faults, self.requests = {}, {}, {}, []
        self.repositories = {}  # that can be written to: whether each is private, and its files
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main"):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.branches[branch] = commit
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if NAME in path:  # the library also asks for lists of its own
            hub.requests.append(path)
        fault = next((fault for pattern, fault in hub.faults.items() if re.search(pattern, path)), None)
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}/(?:revision|resolve)/([^/]+)/?(.*)", path)
        if isinstance(fault, tuple):
            return self.answer(
                fault[0], dict(zip(("X-Error-Code", "X-Error-Message"), fault[1:], strict=False))
            )
        if not found and self.headers["Authorization"]:
            return self.of_a_user(path)
        if not found:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commit, file = hub.branches.get(found[1], found[1]), found[2]
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if not file:
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[file]).hexdigest()}
        return self.answer(200, headers, files[file], is_cut=fault == "cut")

    do_HEAD = do_POST = do_GET

    def of_a_user(self, path):
        """The token is the user's role: "write" or "read". Every file is sent inline, and none by LFS."""
        repositories, role = self.server.repositories, self.headers["Authorization"].split()[1]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        name, call = re.fullmatch(r"/api/(?:models/([^/]+/[^/]+)/?)?(.*)", path).groups()
        reply = {}
        if call == "whoami-v2":
            reply = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": role}}}
        elif name and name not in repositories:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif name and not call:
            files = [{"rfilename": file} for file in repositories[name]["files"]]
            reply = {"id": name, "sha": "1" * 40, "private": repositories[name]["private"], "siblings": files}
        elif role != "write":
            return self.answer(403, {})
        elif call == "repos/create":
            asked = json.loads(body)
            name, private = "{organization}/{name}".format(**asked), asked.get("visibility") == "private"
            status = 409 if name in repositories else 200
            repositories.setdefault(name, {"private": private or asked.get("private", False), "files": {}})
            return self.answer(
                status, {}, json.dumps({"url": f"{self.server.env['HF_ENDPOINT']}/{name}"}).encode()
            )
        elif call == "preupload/main":
            reply["files"] = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
        elif call == "commit/main":
            for line in map(json.loads, body.splitlines()[1:]):
                repositories[name]["files"].pop(line["value"]["path"], None)
                if line["key"] == "file":
                    repositories[name]["files"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
            reply = {
                "commitUrl": f"{self.server.env['HF_ENDPOINT']}/{name}/commit/{'2' * 40}",
                "commitOid": "2" * 40,
            }
        return self.answer(200, {}, json.dumps(reply).encode())

    def answer(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


def connect(cache="hub"):
    """A prelude. The fork has imported huggingface_hub already, offline and with the real address."""
    constants, endpoint = huggingface_hub.constants, os.environ["HF_ENDPOINT"]
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = False, os.path.abspath(cache.format(**os.environ))
    constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = endpoint
    constants.HUGGINGFACE_CO_URL_TEMPLATE = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    _http.time = huggingface_hub.file_download.time = _NoWaiting()


class _NoWaiting:
    """The library's pauses between retries add up to 23 seconds."""

    def __getattr__(self, name):
        return (lambda _: None) if name == "sleep" else getattr(time, name)
