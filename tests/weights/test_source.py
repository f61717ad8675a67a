"""resolve_model, with the real hub client talking to a small hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from splitfire.errors import CheckpointError
from splitfire.spec.source import read_json, resolve_model
from support.checkpoints import bf16, contents, write_model

COMMIT = "c0ffee" + "0" * 34
TENSORS = {"a": bf16((4, 4)), "b": bf16((4,))}
EXTRAS = ["README.md", "consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/config.json"]
# The client reads its settings when it is imported, so each call gets a process.
RESOLVE = """
import json, sys
from splitfire.errors import CheckpointError
from splitfire.spec.source import resolve_config, resolve_model
arguments = json.loads(sys.argv[1])
resolve = resolve_config if arguments.pop("only_config", False) else resolve_model
try:
    answer = {"folder": str(resolve(**arguments))}
except CheckpointError as error:
    answer = {"error": str(error)}
print(json.dumps(answer | {"heavy": sorted({"huggingface_hub", "numpy"} & set(sys.modules))}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        parts = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        _, name, action, revision, path = parts + [""] * (5 - len(parts))
        files = self.server.repositories.get(name)
        if files is None:
            self.answer(404, code="RepoNotFound")
        elif revision not in ("", "main", "v1", COMMIT):
            self.answer(404, code="RevisionNotFound")
        elif action == "tree":
            tree = [{"type": "file", "path": p, "size": len(d), "oid": self.tag(d)} for p, d in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif action != "resolve":
            info = {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            self.answer(200, json.dumps(info).encode())
        elif name == "gated":
            self.answer(401, code="GatedRepo")
        else:
            self.answer(200, files[path])

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": self.tag(body), "X-Repo-Commit": COMMIT, "X-Error-Code": code}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def tag(self, data):
        return hashlib.sha1(data).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    def resolve(model, environment=None, **arguments):
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGINGFACE_"))}
        settings |= {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | (environment or {})
        command = [sys.executable, "-P", "-c", RESOLVE, json.dumps({"model": model, **arguments})]
        return json.loads(subprocess.run(command, env=settings, capture_output=True, check=True).stdout)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.needed = contents(write_model(tmp_path / "model", TENSORS, shards=2))
        server.needed |= {"generation_config.json": b"{}", "additional_chat_templates/tools.jinja": b"{{ tools }}"}
        server.needed["tiktoken.model"] = b"YQ== 0"
        server.repositories = {
            "sharded": server.needed | dict.fromkeys(EXTRAS, b"not needed"),
            "gated": server.needed,
            "pickled": {"config.json": b"{}", "pytorch_model.bin": b"x"},
            "gguf": {"model.gguf": b"x"},
            "packed": contents(Path(__file__).parent / "version_1"),
        }
        server.requests, server.resolve = 0, resolve
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def no_network():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, but not listening
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
def test_only_what_serving_needs_is_downloaded_and_only_once(hub, revision):
    folder = hub.resolve("org/sharded", revision=revision)["folder"]
    assert contents(Path(folder)) == hub.needed
    hub.requests = 0
    assert hub.resolve("org/sharded", revision=revision) == {"folder": folder, "heavy": []}
    assert hub.requests == 0


def test_a_partial_cache_is_noticed_and_completed(hub, no_network):
    folder = Path(hub.resolve("org/sharded", weights=False)["folder"])
    assert set(contents(folder)) == {name for name in hub.needed if "safetensors" not in name}
    assert "not fully cached" in hub.resolve("org/sharded", no_network)["error"]
    hub.resolve("org/sharded")
    for name in ("generation_config.json", "model-00002-of-00002.safetensors"):
        (folder / name).resolve().unlink()
        hub.resolve("org/sharded")
        assert contents(folder) == hub.needed


def test_a_plan_downloads_only_the_config(hub, no_network):
    path = Path(hub.resolve("org/sharded", only_config=True)["folder"])
    assert contents(path.parent) == {"config.json": hub.needed["config.json"]}
    assert hub.resolve("org/sharded", no_network, only_config=True) == {"folder": str(path), "heavy": []}
    assert contents(Path(hub.resolve("org/sharded")["folder"])) == hub.needed


def test_a_cache_without_a_listing_still_works_offline(hub, no_network):
    folder = Path(hub.resolve("org/sharded")["folder"])
    shutil.rmtree(folder.parents[1] / "trees")
    assert hub.resolve("org/sharded", no_network)["folder"] == str(folder)
    (folder / "model-00001-of-00002.safetensors").unlink()
    assert "HF_HUB_OFFLINE" in hub.resolve("org/sharded", {"HF_HUB_OFFLINE": "1"})["error"]


def test_a_packed_model_can_come_from_the_hub(hub):
    assert contents(Path(hub.resolve("org/packed")["folder"])) == hub.repositories["packed"]


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/unknown", None, "is neither a folder nor a model"),
        ("org/gated", None, "is gated"),
        ("org/sharded", "v9", "has no revision 'v9'"),
        ("org/pickled", None, "has no safetensors weights"),
        ("org/gguf", None, "has no config.json"),
    ],
)
def test_what_the_hub_cannot_supply_is_one_clear_line(hub, model, revision, message):
    (line,) = hub.resolve(model, revision=revision)["error"].splitlines()
    assert line.startswith(f"{model} {message}")


def test_no_network_is_one_clear_line(hub, no_network):
    (line,) = hub.resolve("org/sharded", no_network)["error"].splitlines()
    assert "downloading it failed" in line
    assert "refused" in line


def test_folders(tmp_path):
    folder = write_model(tmp_path / "model", TENSORS, shards=2)
    assert resolve_model(str(folder)) == folder
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert resolve_model(str(folder), weights=False) == folder
    for model, message in [
        (folder, "model-00002-of-00002.safetensors is missing"),
        (tmp_path, "has no safetensors weights"),
        (tmp_path / "nowhere", "nowhere does not exist"),
        ("./nowhere", "nowhere does not exist"),
        (folder / "config.json", "is a file"),
        ("/" + "x" * 5000, "cannot be read"),
        ("", "is empty"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            resolve_model(str(model))


@pytest.mark.parametrize("content", [None, b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(6))
def test_bad_json_is_refused_by_name(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json is (missing|damaged)"):
        read_json(tmp_path / "config.json")
