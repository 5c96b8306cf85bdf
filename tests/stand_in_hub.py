"""As much of the Hugging Face Hub as its real client needs to upload and download a few small files."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_stand_in"


class Handler(BaseHTTPRequestHandler):
    def reply(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, parts = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path.split("/")[2:]
        repos, address = self.server.repos, f"http://{self.headers['Host']}"
        if parts == ["validate-yaml"]:
            return self.reply({})
        if not self.is_signed_in():
            return self.reply({"error": "Invalid username or password."}, 403)
        if parts == ["repos", "create"]:
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            repos.setdefault(
                name, {"private": bool(request.get("private") or request.get("visibility") == "private"), "commits": {}}
            )
            return self.reply({"url": f"{address}/{name}"})
        name = "/".join(parts[1:3])
        if parts[3] == "preupload":
            return self.reply(
                {
                    "files": [
                        file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
                    ]
                }
            )
        files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        commit = hashlib.sha1(body).hexdigest()
        repos[name]["commits"][commit] = {file["path"]: base64.b64decode(file["content"]) for file in files}
        return self.reply({"commitUrl": f"{address}/{name}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")[1:]
        name = "/".join(parts[:2])
        repo = self.server.repos.get(name)
        if name == "org/gated":
            return self.reply(status=403, X_Error_Code="GatedRepo")
        if repo is None or (repo["private"] and not self.is_signed_in()):
            return self.reply(status=404, X_Error_Code="RepoNotFound")
        if len(parts) == 2:
            return self.reply({"id": name, "private": repo["private"]})
        commit = next(reversed(repo["commits"]), None) if parts[3] == "main" else parts[3]
        if commit not in repo["commits"]:
            return self.reply(status=404, X_Error_Code="RevisionNotFound")
        content = repo["commits"][commit].get("/".join(parts[4:]))
        if content is None:
            return self.reply(status=404, X_Error_Code="EntryNotFound")
        return self.reply(content, X_Repo_Commit=commit, ETag=hashlib.sha1(content).hexdigest())

    do_HEAD = do_GET

    def is_signed_in(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", server.repos
        server.shutdown()
