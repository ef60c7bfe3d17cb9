"""Downloads, from a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from minimal_ccd import InputError, load_model
from tests.helpers import GOLDEN

COMMIT = "a" * 40
FILES = {path.name: path.read_bytes() for path in (GOLDEN / "qwen2").iterdir()}
FILES["consolidated.safetensors"] = b"another layout"


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        name, headers = self.path.partition("?")[0].rpartition("/")[2], {}
        status, body = 200, b""
        if "/gated" in self.path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif "/tiny" not in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in self.path:
            listing = [
                {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for n, c in FILES.items()
            ]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps(
                {"id": "own/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        else:
            body = FILES[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            self.server.asked.add(name)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_GET = do_HEAD = answer

    def log_message(self, *arguments):
        """Silent."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub):
    assert load_model("own/tiny").revision == COMMIT
    assert hub.asked == FILES.keys() - {
        "consolidated.safetensors",
        "golden.json",
        "golden.safetensors",
    }
    stop(hub)
    assert load_model("own/tiny").layer_count == 3


@pytest.mark.parametrize(
    ("name", "cause"), [("own/gated", "is gated"), ("own/other", "was not found")]
)
def test_a_gated_or_unknown_model(hub, name, cause):
    with pytest.raises(InputError, match=cause):
        load_model(name)


def test_no_network(hub):
    stop(hub)
    with pytest.raises(InputError, match="not cached and could not be downloaded"):
        load_model("own/tiny")
