"""resolve_model, with the real hub client talking to a small hub on the loopback interface."""

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from splitfire.errors import CheckpointError
from splitfire.files import INDEX, read_json
from splitfire.loading.source import resolve_model
from support.checkpoints import bf16, contents, write_model
from support.gguf_files import tiny_llama, write_gguf

COMMIT = "c0ffee" + "0" * 34
NEWER = "beef" + "0" * 36
TENSORS = {"a": bf16((4, 4)), "b": bf16((4,))}
EXTRAS = ["README.md", "consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/config.json"]
# The client reads its settings when it is imported, so each call gets a process.
RESOLVE = """
import json, sys, time
from splitfire.errors import CheckpointError
from splitfire.loading.source import resolve_config, resolve_model
arguments, waits = json.loads(sys.argv[1]), []
time.sleep = waits.append
resolve = resolve_config if arguments.pop("only_config", False) else resolve_model
if "quantisation" in arguments:
    from splitfire.tokenizer.servable import fetch_servable as resolve
try:
    answer = {"folder": str(resolve(**arguments))}
except CheckpointError as error:
    answer = {"error": str(error)}
answer |= {"waits": waits} if waits else {}
print(json.dumps(answer | {"heavy": sorted({"huggingface_hub", "numpy"} & set(sys.modules))}))
"""
FILL = """
import json, sys, huggingface_hub
arguments = json.loads(sys.argv[1])
print(json.dumps(huggingface_hub.snapshot_download(arguments.pop("model"), **arguments)))
"""
MOVED_MEANWHILE = """
import json, sys, huggingface_hub
from splitfire.loading.source import resolve_model
first = resolve_model("org/sharded")
huggingface_hub.snapshot_download("org/sharded")
print(json.dumps([first.name, resolve_model("org/sharded", weights=False).name]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        parts = unquote(self.path).split("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        _, name, action, revision, path = parts + [""] * (5 - len(parts))
        self.commit = hub.main if revision in ("", "main", "v1") or path in hub.stale_files else revision
        files = hub.repositories.get(name) if self.commit == COMMIT else hub.other_commits.get(self.commit)
        hub.on_request(path)
        if hub.rate_limits.pop((action, path), None):
            self.answer(429)
        elif name not in hub.repositories:
            self.answer(404, code="RepoNotFound")
        elif files is None or (action == "tree" and not hub.has_listing):
            self.answer(404, code="RevisionNotFound")
        elif action == "tree":
            tree = [{"type": "file", "path": p, "size": len(d), "oid": self.tag(d)} for p, d in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif action != "resolve":
            info = {"id": f"org/{name}", "sha": hub.described or self.commit}
            self.answer(200, json.dumps(info | {"siblings": [{"rfilename": path} for path in files]}).encode())
        elif name in ("gated", "forbidden"):
            self.answer(*((401, b"", "GatedRepo") if name == "gated" else (403,)))
        elif (
            path in files
            and hub.has_ranges
            and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""))
        ):
            self.answer(206, files[path][int(wanted[1]) : int(wanted[2]) + 1])
        else:
            self.answer(*((200, files[path]) if path in files else (404, b"", "EntryNotFound")))

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": self.tag(body), "X-Repo-Commit": self.commit}
        headers |= {"Retry-After": 7} if status == 429 else {"X-Error-Code": code}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += len(body)
            with suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(body)

    def tag(self, data):
        return hashlib.sha1(data).hexdigest()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    def resolve(model, environment=None, program=RESOLVE, **arguments):
        settings = {
            name: value for name, value in os.environ.items() if not re.match("HF_|HUGGINGFACE_|.*(?i:_proxy)$", name)
        }
        settings |= {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | (environment or {})
        command = [sys.executable, "-P", "-c", program, json.dumps({"model": model, **arguments})]
        result = subprocess.run(command, env=settings, capture_output=True, check=True, text=True)
        server.stderr = result.stderr
        return json.loads(result.stdout)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.needed = contents(write_model(tmp_path / "model", TENSORS, shards=2))
        server.needed |= {"generation_config.json": b"{}", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
        server.needed["tiktoken.model"] = b"YQ== 0"
        server.repositories = {
            "sharded": server.needed | dict.fromkeys(EXTRAS, b"not needed"),
            "gated": server.needed,
            "forbidden": server.needed,
            "pickled": {"config.json": b"{}", "pytorch_model.bin": b"x"},
            "adapter": {"adapter_config.json": b'{"base_model_name_or_path": "a/b"}'},
            "gguf": {"model.gguf": b"x"},
            "packed": contents(Path(__file__).parent / "version_1"),
        }
        server.main, server.described, server.has_listing, server.on_request = COMMIT, None, True, lambda path: None
        server.other_commits, server.rate_limits, server.stale_files = {}, {}, ()
        server.requests, server.sent_bytes, server.has_ranges, server.resolve = 0, 0, True, resolve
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
    heavy = ["huggingface_hub"] * (revision != COMMIT)
    assert hub.resolve("org/sharded", revision=revision) == {"folder": folder, "heavy": heavy}
    assert hub.requests == (revision != COMMIT)  # to see whether it has moved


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
    assert hub.resolve("org/sharded", no_network, only_config=True)["folder"] == str(path)
    assert contents(Path(hub.resolve("org/sharded")["folder"])) == hub.needed


def test_a_cache_without_a_listing_still_works_offline(hub, no_network):
    folder = Path(hub.resolve("org/sharded")["folder"])
    shutil.rmtree(folder.parents[1] / "trees")
    answer = hub.resolve("org/sharded", no_network)
    assert (answer["folder"], answer.get("waits")) == (str(folder), None)
    (folder / "model-00001-of-00002.safetensors").unlink()
    assert "HF_HUB_OFFLINE" in hub.resolve("org/sharded", {"HF_HUB_OFFLINE": "1"})["error"]


def test_a_rate_limit_is_waited_out(hub):
    limited = [("", ""), ("tree", ""), ("resolve", "config.json"), ("resolve", "model-00002-of-00002.safetensors")]
    hub.rate_limits = dict.fromkeys(limited, True)
    answer = hub.resolve("org/sharded")
    assert contents(Path(answer["folder"])) == hub.needed
    assert not hub.rate_limits.keys() & limited[1:]
    assert max(answer["waits"]) >= 7


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_mirror_may_describe_a_commit_that_it_does_not_serve(hub, no_network, has_listing):
    hub.described, hub.has_listing = NEWER, has_listing
    folder = Path(hub.resolve("org/sharded")["folder"])
    assert (folder.name, contents(folder)) == (COMMIT, hub.needed)
    assert hub.resolve("org/sharded", {"HF_HUB_OFFLINE": "1"}) == {"folder": str(folder), "heavy": []}


def test_all_files_come_from_one_commit_while_the_branch_moves(hub):
    hub.other_commits[NEWER] = dict.fromkeys(hub.needed, b"newer")
    hub.on_request = lambda path: path == "tokenizer.json" and setattr(hub, "main", NEWER)
    assert contents(Path(hub.resolve("org/sharded")["folder"])) == hub.needed
    assert hub.main == NEWER


def test_a_file_from_another_commit_is_refused(hub):
    hub.other_commits[NEWER], hub.main, hub.stale_files = hub.needed, NEWER, ["tokenizer.json"]
    assert "tokenizer.json came from another commit" in hub.resolve("org/sharded", revision=COMMIT)["error"]


def test_a_branch_that_another_program_moved_is_followed_from_the_next_start(hub, no_network, tmp_path):
    assert Path(hub.resolve("org/sharded")["folder"]).name == COMMIT
    hub.other_commits[NEWER] = hub.needed
    hub.on_request = lambda _: setattr(hub, "main", NEWER)  # just after the first answer
    assert hub.resolve("org/sharded", program=MOVED_MEANWHILE) == [COMMIT, COMMIT]
    assert Path(hub.resolve("org/sharded", no_network)["folder"]).name == NEWER
    assert "error" in hub.resolve("org/sharded", {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"})


def test_a_cached_branch_is_refreshed_unless_the_hub_is_out_of_reach(hub, no_network):
    hub.resolve("org/sharded")
    hub.other_commits[NEWER], hub.main = hub.needed | {"generation_config.json": b"{ }"}, NEWER
    for environment in (no_network, {"HF_HUB_OFFLINE": "1"}):
        assert Path(hub.resolve("org/sharded", environment)["folder"]).name == COMMIT
    assert contents(Path(hub.resolve("org/sharded")["folder"])) == hub.other_commits[NEWER]


def test_a_cache_of_only_json_and_safetensors_works_offline_with_a_warning(hub):
    hub.repositories["sharded"]["chat_template.jinja"] = b"{{ messages }}"
    folder = hub.resolve("org/sharded", program=FILL, allow_patterns=["*.json", "*.safetensors"])
    assert hub.resolve("org/sharded", {"HF_HUB_OFFLINE": "1"})["folder"] == folder
    assert "served without chat_template.jinja" in hub.stderr


def test_shards_with_no_index_are_found_in_the_listing(hub):
    del hub.repositories["sharded"]["model.safetensors.index.json"]
    assert set(contents(Path(hub.resolve("org/sharded")["folder"]))) == hub.needed.keys() - {INDEX}


@pytest.mark.parametrize("fault", ["config.json", "tokenizer.json"])
def test_what_cannot_be_served_is_refused_before_its_weights_are_downloaded(hub, fault):
    asked = []
    hub.on_request = asked.append
    if fault == "tokenizer.json":
        sizes = ("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings")
        config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1} | dict.fromkeys(sizes, 64)
        hub.repositories["sharded"]["config.json"] = json.dumps(config).encode()
    assert fault in hub.resolve("org/sharded", revision=None, quantisation=None)["error"]
    assert not [path for path in asked if path.endswith(".safetensors")]


def test_a_cache_that_lacks_what_transformers_does_not_read_works_offline(hub, no_network):
    folder = hub.resolve("org/sharded", program=FILL, ignore_patterns=["tiktoken.model"])
    answer = hub.resolve("org/sharded", no_network)
    assert (answer["folder"], answer.get("waits")) == (folder, None)
    assert hub.resolve("org/sharded")["folder"] == folder
    assert hub.needed.items() <= contents(Path(folder)).items()


def test_a_packed_model_can_come_from_the_hub(hub):
    assert contents(Path(hub.resolve("org/packed")["folder"])) == hub.repositories["packed"]


def test_a_plan_fetches_the_file_in_which_modelopt_describes_its_quantisation(hub):
    hub.repositories["sharded"]["hf_quant_config.json"] = b"{}"
    path = Path(hub.resolve("org/sharded", only_config=True)["folder"])
    assert set(contents(path.parent)) == {"config.json", "hf_quant_config.json"}


@pytest.fixture
def gguf_parts(hub, tmp_path):
    """Gives org/gguf a model in two parts, as the type F32, and a file that is no GGUF, as Q8_0."""
    (folder := tmp_path / "parts").mkdir()
    metadata, tensors = tiny_llama(width=512)
    write_gguf(
        folder / "m-F32.gguf",
        metadata,
        tensors | {"rope_freqs.weight": tensors["output_norm.weight"][:128]},
        split_max_tensors=6,
    )
    parts = {f"F32/{name}": data for name, data in contents(folder).items()}
    hub.repositories["gguf"] = parts | {"m-Q8_0.gguf": bytes(4 << 20), "m-Q4_0-00001-of-00002.gguf": b"x"}
    return parts


def test_a_gguf_is_downloaded_by_its_type_in_any_case_and_only_once(hub, gguf_parts, no_network):
    first = Path(hub.resolve("org/gguf:f32")["folder"])
    assert (first.name, contents(first.parents[1])) == ("m-F32-00001-of-00002.gguf", gguf_parts)
    hub.requests = 0
    assert hub.resolve("org/gguf:f32")["folder"] == str(first)
    assert hub.resolve("org/gguf:F32", no_network)["folder"] == str(first)  # which has no memo
    assert hub.requests == 1
    first.with_name("m-F32-00002-of-00002.gguf").resolve().unlink()
    assert hub.resolve("org/gguf:f32")["folder"] == str(first)
    assert contents(first.parents[1]) == gguf_parts


@pytest.mark.parametrize("has_ranges", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_gateway_or_a_plan_reads_only_a_ggufs_headers(hub, gguf_parts, no_network, tmp_path, has_ranges):
    hub.has_ranges, cache = has_ranges, {"SPLITFIRE_CACHE_DIR": str(tmp_path / "cache")}
    config = Path(hub.resolve("org/gguf:F32", cache, only_config=True)["folder"])
    assert contents(config.parent) == contents(resolve_model(str(next(tmp_path.glob("parts/*"))), weights=False))
    assert not list(tmp_path.glob("hf/**/*.gguf"))
    assert not has_ranges or hub.sent_bytes < sum(map(len, gguf_parts.values())) / 10
    assert hub.resolve("org/gguf:F32", cache | no_network, weights=False)["folder"] == str(config.parent)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/gguf:Q8_0", "org/gguf/m-Q8_0.gguf is not a GGUF file"),
        pytest.param("org/gguf:Q6_K", "org/gguf has no GGUF file for 'Q6_K', only F32/m-F32-0", marks=pytest.mark.full),
        pytest.param("org/gguf:Q4_0", "org/gguf lacks m-Q4_0-00002-of-00002.gguf", marks=pytest.mark.full),
        pytest.param("org/unknown:Q4_0", "org/unknown is neither a folder nor a model", marks=pytest.mark.full),
    ],
)
def test_a_gguf_that_cannot_be_served_is_refused_before_its_download(hub, gguf_parts, model, message):
    assert hub.resolve(model)["error"].startswith(message)
    assert hub.sent_bytes < 1 << 20


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/unknown", None, "is neither a folder nor a model"),
        ("org/gated", None, "is gated"),
        ("org/forbidden", None, "is not a folder and is not fully cached, and downloading it failed: the Hub answered"),
        ("org/sharded", "v9", "has no revision 'v9'"),
        ("org/pickled", None, "has no safetensors weights"),
        ("org/adapter", None, "is a LoRA adapter for a/b"),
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


@pytest.mark.full
def test_a_moved_branch_refreshes_a_gguf_too(hub, gguf_parts):
    hub.resolve("org/gguf:F32")
    hub.other_commits[NEWER], hub.main = gguf_parts, NEWER
    assert NEWER in hub.resolve("org/gguf:F32")["folder"]


def test_a_folder_costs_no_import_of_the_client(hub, tmp_path):
    assert hub.resolve(str(tmp_path / "model")) == {"folder": str(tmp_path / "model"), "heavy": []}


def test_folders(tmp_path):
    folder = write_model(tmp_path / "model", TENSORS, shards=2)
    assert resolve_model(str(folder)) == folder
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert resolve_model(str(folder), weights=False) == folder
    for model, message in [
        (folder, "model-00002-of-00002.safetensors is missing"),
        (tmp_path, "has models inside it"),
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
