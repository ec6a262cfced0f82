"""A hub on the loopback interface, which serves the folders `root/OWNER/REPO`."""

import contextlib
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_mock"


class Handler(BaseHTTPRequestHandler):
    """Revisions other than main are folders `REPO@REVISION`.

    A repo that holds a file GATED needs `TOKEN`. One that holds MIRROR serves files by commit only. One that
    holds FORBIDDEN refuses with the text of that file.
    """

    def do_HEAD(self):
        match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", unquote(urlparse(self.path).path))
        if not match or not (self.server.root / match[1]).is_dir():
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        repo, revision, name = match.groups()
        if (self.server.root / repo / "GATED").exists() and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if (self.server.root / repo / "FORBIDDEN").exists():
            return self.answer(403, {"X-Error-Message": (self.server.root / repo / "FORBIDDEN").read_text()})
        if (self.server.root / repo / "MIRROR").exists() and revision not in self.server.commits:
            return self.answer(404, {})
        revision = self.server.commits.get(revision, revision)
        folder = self.server.root / (repo if revision == "main" else f"{repo}@{revision}")
        if not folder.is_dir():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, file = self.commit(revision), folder / name
        if not file.is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = hashlib.sha1(bytes(file)).hexdigest()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"', "Content-Length": file.stat().st_size})
        return file

    def do_GET(self):
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)", urlparse(self.path).path)
        if match and (self.server.root / match[1] / "MIRROR").exists():
            body = json.dumps({"id": match[1], "sha": self.commit("main")}).encode()
            self.answer(200, {"Content-Length": len(body)})
            self.wfile.write(body)
        elif file := self.do_HEAD():
            self.server.downloads.append(file.relative_to(self.server.root).as_posix())
            with open(file, "rb") as content:
                shutil.copyfileobj(content, self.wfile)

    def commit(self, revision):
        commit = hashlib.sha1(revision.encode()).hexdigest()
        self.server.commits[commit] = revision
        return commit

    def answer(self, status, headers):
        self.server.requests += 1
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.downloads, server.commits, server.requests = root, [], {}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
