"""A web server on this machine, and a home folder of its own for each test."""

import http.server
import threading

import pytest

from kerasish.datasets import sources


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/").partition("?")[0]
        self.server.requests.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        if name in self.server.raw:
            self.wfile.write(self.server.files[name])
            return
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.files[name]) + self.server.withheld_bytes)
        self.end_headers()
        self.wfile.write(self.server.files[name])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("KERASISH_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KERAS_HOME", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.withheld_bytes = {}, [], 0
        server.raw = set()  # The files that hold a whole response, with its head.
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(sources, "BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()
