"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as reading a data set needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"/(api/)?datasets/(?P<repo>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?")


class Hub:
    """It holds one data set, `lab/chats`."""

    def __init__(self):
        self.commits = {}
        self.downloads = []

    def commit(self, files):
        """Returns the commit, which becomes main."""
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, method, url):
        route = _ROUTE.fullmatch(unquote(urlsplit(url).path))
        if not route or route["repo"] != "lab/chats":
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        commit = self.main if route["revision"] in (None, "main") else route["revision"]
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        files = self.commits[commit]
        path = route["path"]
        headers = {"X-Repo-Commit": commit}
        if route["verb"] in (None, "revision"):
            return 200, headers, json.dumps({"id": "lab/chats", "sha": commit}).encode()
        if route["verb"] == "tree" and (entries := _listing(files, path, "recursive=true" in url.lower())):
            return 200, headers, json.dumps(entries).encode()
        if route["verb"] == "resolve" and path in files:
            self.downloads += [path] if method == "GET" else []
            return 200, headers | {"ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}, files[path]
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b"{}"


def _listing(files, folder, is_recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for name in (name for name in files if name.startswith(prefix)):
        first, slash, _ = name.removeprefix(prefix).partition("/")
        if slash:
            entries[first] = {"type": "directory", "path": prefix + first, "oid": "0"}
        if is_recursive or not slash:
            entries[name] = {"type": "file", "path": name, "oid": "0", "size": len(files[name])}
    return list(entries.values())


@contextmanager
def serving(hub):
    """Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
