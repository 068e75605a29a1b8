"""A stand-in for the Hub that serves one data set's folder, and a way to run scripts against it alone."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c" * 40
_LOOPBACK_ONLY = """
import runpy, socket, sys
def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        if arguments[0] != "datasets-server.127.0.0.1":  # the Hub's own viewer, which `datasets` can do without
            print(f"a test tried to reach {arguments[0]}", file=sys.stderr)
        raise socket.gaierror(f"no route to {arguments[0]}")
sys.addaudithook(refuse_other_hosts)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(script, *arguments, endpoint, home):
    """Runs in `home`, with the default caches in `home/defaults`. Fails if the script looks up another host."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(home / "defaults"), "NO_PROXY": "*"}
    command = [sys.executable, "-c", _LOOPBACK_ONLY, script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=300)
    assert "a test tried to reach" not in done.stderr, done.stderr
    return done


@dataclass
class Link:
    """Counts the bytes of files that are sent, and drops the connection when they reach `cut_at`."""

    sent: int = 0
    cut_at: int | None = None
    stays_down: bool = False
    has_ranges: bool = True
    at_cut: Callable[[], object] = lambda: None

    def carry(self, body, stream):
        passing = body if self.cut_at is None else body[: self.cut_at - self.sent]
        self.sent += len(passing)
        stream.write(passing)
        if len(passing) < len(body):
            self.cut_at = self.cut_at if self.stays_down else None
            self.at_cut()


class Replies(BaseHTTPRequestHandler):
    def send_json(self, value):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send_file(self, data, commit=COMMIT, link=None):
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        if (span := self.headers.get("Range")) and (link is None or link.has_ranges):
            first, last = span.removeprefix("bytes=").split("-")
            self.reply(206, data[int(first) : int(last or len(data)) + 1], headers, link)
        else:
            self.reply(200, data, headers, link)

    def reply(self, status, body, headers, link=None):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            (link or Link()).carry(body, self.wfile)

    def log_message(self, *arguments):
        pass


def serving(repo_id, folder, link=None):
    """Yields the endpoint."""
    return listening(_handler(repo_id, folder, link))


def serving_all(folders):
    """From each data set's id to its folder. One server, and so one interpreter, does for all of them."""
    handlers = {repo_id: _handler(repo_id, folder) for repo_id, folder in folders.items()}

    class Hub(Replies):
        def do_GET(self):
            path = urlparse(self.path).path + "/"
            repo_id = next((name for name in handlers if f"/{name}/" in path), next(iter(handlers)))
            getattr(handlers[repo_id], f"do_{self.command}")(self)

        do_HEAD = do_POST = do_GET

    return listening(Hub)


def _handler(repo_id, folder, link=None):
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    entries = {}
    for name, data in files.items():
        blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
        entries[name] = {"type": "file", "path": name, "size": len(data), "oid": blob}
        if name.endswith(".parquet"):
            entries[name]["lfs"] = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    for parent in {parent.as_posix() for name in files for parent in PurePosixPath(name).parents[:-1]}:
        entries[parent] = {"type": "directory", "path": parent, "oid": "0"}

    class Handler(Replies):
        def do_GET(self):
            url = urlparse(self.path)
            path, api = unquote(url.path), f"/api/datasets/{repo_id}"
            name = path.partition("/resolve/")[2].partition("/")[2]
            if path.startswith(f"/datasets/{repo_id}/resolve/") and name in files:
                self.send_file(files[name], link=link)
            elif path.startswith(f"{api}/tree/"):
                parent = path.removeprefix(f"{api}/tree/").partition("/")[2]
                deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
                found = [e for n, e in entries.items() if n.rpartition("/")[0] == parent or (deep and not parent)]
                self.send_json(found)
            elif path == api or path.startswith(f"{api}/revision/"):
                self.send_json({"id": repo_id, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
            else:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound" if repo_id in path else "RepoNotFound"})

        do_HEAD = do_GET

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            wanted = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            self.send_json([entries[name] for name in wanted if name in entries])

    return Handler


@contextmanager
def listening(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
