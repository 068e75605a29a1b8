"""A stand-in for the Hub's model repositories, for the real client in this process. It can also fail."""

import base64
import hashlib
import json
import re
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import huggingface_hub
from huggingface_hub import HfApi, ModelCard, constants
from loopback_hub import Replies, listening

TOKEN, USER, CUT = "hf_stand_in", "me", "cut"
_LICENCES = (None, "apache-2.0", "mit", "other")
_REPO = r"(?P<name>[\w.-]+/[\w.-]+?)"


@dataclass
class Repo:
    private: bool
    history: list[dict[str, bytes]] = field(default_factory=lambda: [{".gitattributes": b""}])
    refs: dict[str, int] = field(default_factory=dict)  # other branches and tags, as places in the history
    writable: bool = True  # with the token

    @property
    def files(self):
        return self.history[-1]

    def commit(self, revision="main"):
        """Its id and its files. KeyError if there is none."""
        commits = {f"{place:040x}": place for place in range(len(self.history))}
        place = (commits | self.refs | {"main": len(self.history) - 1})[revision]
        return f"{place:040x}", self.history[place]


@dataclass
class Hub:
    endpoint: str = ""
    role: str = "write"
    scopes: list[tuple[str, str, list[str]]] = field(default_factory=list)  # a fine-grained token's: type, name, rights
    orgs: dict[str, str] = field(default_factory=lambda: {"org": "write"})  # the user's role in each
    repos: dict[str, Repo] = field(default_factory=dict)
    faults: dict[str, list] = field(default_factory=dict)  # for a route, the statuses or CUTs of its next calls
    calls: list[str] = field(default_factory=list)
    received: list[bytes] = field(default_factory=list)  # every request: its path, headers and body
    large_files: dict[str, bytes] = field(default_factory=dict)


class _Handler(Replies):
    hub: Hub
    routes = (
        ("whoami", "/api/whoami-v2"),
        ("create", "/api/repos/create"),
        ("validate", "/api/validate-yaml"),
        ("preupload", f"/api/models/{_REPO}/preupload/main"),
        ("commit", f"/api/models/{_REPO}/commit/main"),
        ("tree", rf"/api/models/{_REPO}/tree/(?P<revision>\w+)(/(?P<folder>.*))?"),
        ("may_write", f"/api/models/{_REPO}/auth-check/write"),
        ("info", rf"/api/models/{_REPO}(/revision/(?P<revision>.+))?"),
        ("batch", rf"/{_REPO}\.git/info/lfs/objects/batch"),
        ("upload", r"/upload/(?P<oid>\w+)"),
        ("download", rf"/{_REPO}/resolve/(?P<revision>refs/pr/\d+|[\w.-]+)/(?P<file>.+)"),
    )

    def do_GET(self):
        hub, path, size = self.hub, unquote(urlparse(self.path).path), int(self.headers.get("Content-Length", 0))
        found = ((route, match) for route, pattern in self.routes if (match := re.fullmatch(pattern, path)))
        route, match = next(found, (None, None))
        hub.calls.append(route)
        fault = hub.faults[route].pop(0) if hub.faults.get(route) else None
        self.body = self.rfile.read(size // 2 if fault == CUT else size)
        hub.received.append(f"{self.path}\n{self.headers}".encode() + self.body)
        if fault == CUT:
            return self.connection.shutdown(socket.SHUT_RDWR)
        if fault or not route:
            return self.reply(fault or 404, b"<html>Sorry</html>", {})
        parts = {name: value for name, value in match.groupdict().items() if value}
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not known and route not in ("info", "tree", "download", "upload"):
            return self.reply(401, b"{}", {"X-Error-Message": "Invalid credentials in Authorization header"})
        if "name" in parts and (parts["name"] not in hub.repos or (hub.repos[parts["name"]].private and not known)):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "revision" in parts:
            try:
                hub.repos[parts["name"]].commit(parts["revision"])
            except KeyError:
                return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        return getattr(self, route)(**parts)

    do_HEAD = do_POST = do_PUT = do_GET

    def whoami(self):
        token = {"role": self.hub.role}
        if self.hub.role == "fineGrained":
            scoped = [{"entity": {"type": t, "name": n}, "permissions": rights} for t, n, rights in self.hub.scopes]
            token["fineGrained"] = {"global": [], "scoped": scoped}
        orgs = [{"name": name, "roleInOrg": role} for name, role in self.hub.orgs.items()]
        self.send_json({"name": USER, "orgs": orgs, "auth": {"accessToken": token}})

    def may_write(self, name):
        self.reply(200 if self.hub.repos[name].writable else 403, b"{}", {})

    def create(self):
        wanted = json.loads(self.body)
        name = f"{wanted['organization'] or USER}/{wanted['name']}"
        status = 409 if name in self.hub.repos else 200
        self.hub.repos.setdefault(name, Repo(wanted.get("private") or wanted.get("visibility") == "private"))
        self.reply(status, json.dumps({"url": f"{self.hub.endpoint}/{name}"}).encode(), {})

    def validate(self):
        data = ModelCard(json.loads(self.body)["content"]).data
        valid = data.license in _LICENCES and re.fullmatch(_REPO, data.base_model or "no/base")
        errors = [] if valid else [{"message": '"license" or "base_model" is not allowed'}]
        self.reply(200 if valid else 400, json.dumps({"errors": errors}).encode(), {})

    def preupload(self, name):
        modes = {
            file["path"]: "lfs" if file["path"].endswith((".safetensors", ".png", ".model")) else "regular"
            for file in json.loads(self.body)["files"]
        }
        self.send_json({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.hub.large_files:
                each["actions"] = {"upload": {"href": f"{self.hub.endpoint}/upload/{each['oid']}"}}
        self.send_json({"transfer": "basic", "objects": objects})

    def upload(self, oid):
        if whole := hashlib.sha256(self.body).hexdigest() == oid:
            self.hub.large_files[oid] = self.body
        self.reply(200 if whole else 400, b"", {})

    def commit(self, name):
        repo = self.hub.repos[name]
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.hub.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        if files != repo.files:
            repo.history.append(files)
        commit, _ = repo.commit()
        self.send_json({"commitUrl": f"{self.hub.endpoint}/{name}/commit/{commit}", "commitOid": commit})

    def info(self, name, revision="main"):
        repo = self.hub.repos[name]
        commit, files = repo.commit(revision)
        siblings = [{"rfilename": file} for file in files]
        self.send_json({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})

    def tree(self, name, revision, folder=""):
        _, files = self.hub.repos[name].commit(revision)
        inside = {path: data for path, data in files.items() if path.startswith(folder)}
        self.send_json([{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in inside.items()])

    def download(self, name, revision, file):
        commit, files = self.hub.repos[name].commit(revision)
        if file in files:
            self.send_file(files[file], commit)
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})


def _lent(endpoint):
    """An `HfApi.endpoint` that puts `endpoint` in the default's place, and is never stored.

    Libraries keep one client for the whole process, and any test may be the first to make it.
    """
    default = constants.ENDPOINT

    def read(client):
        stored = vars(client)["endpoint"]
        return endpoint if stored == default else stored

    def store(client, given):
        vars(client)["endpoint"] = default if given == endpoint else given

    return property(read, store)


@contextmanager
def standing_in(monkeypatch, home):
    """Yields a `Hub`. The client is logged in to it, and does not wait between tries."""
    hub = Hub()
    with listening(type("Handler", (_Handler,), {"hub": hub})) as hub.endpoint:
        monkeypatch.setattr(HfApi, "endpoint", _lent(hub.endpoint), raising=False)
        for name, value in {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": TOKEN, "NO_PROXY": "*", "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_TELEMETRY": True,  # it adds a request to whichever test is first in its process
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setattr("dpclip.release.push.sleep", lambda seconds: None)
        huggingface_hub.close_session()  # a session keeps the proxies that it was made with
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
