"""From flags and variables to each service's config. Nothing is started here."""

import dataclasses
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.cli.commands import COMMANDS
from splitfire.config import (
    GatewayConfig,
    KernelChoice,
    ModelConfig,
    StoreConfig,
    Transport,
    WeightFormat,
    WorkerConfig,
)
from splitfire.launcher.child import decode_config, encode_start_message
from splitfire.loading.source import resolve_model
from splitfire.sizes import format_size, parse_size
from support.cli import invoke
from support.embedders import MINILM
from support.stack import run

WORKER_FLAGS = {
    "--max-model-len": "512",
    "--max-num-seqs": "7",
    "--max-num-batched-tokens": "96",
    "--kv-cache-memory": "64MiB",
    "--kv-transport": "grpc",
    "--weights": "dense",
    "--quantization": "int4",
    "--weight-cache-size": "0",
    "--kernels": "reference",
    "--threads": "3",
    "--drain-timeout": "1.5",
}
WORKER = WorkerConfig(
    max_model_len=512,
    max_num_seqs=7,
    max_num_batched_tokens=96,
    kv_cache_bytes=64 << 20,
    kv_transport=Transport.GRPC,
    weights=WeightFormat.DENSE,
    quantisation="int4",
    weight_cache_bytes=0,
    kernels=KernelChoice.REFERENCE,
    threads=3,
    drain_timeout_s=1.5,
)


pytestmark = pytest.mark.usefixtures("config_of")


@pytest.mark.parametrize("as_variables", [False, True])
def test_worker_settings_arrive(config_of, as_variables):
    flags = [] if as_variables else [word for pair in WORKER_FLAGS.items() for word in pair]
    variables = {f"SPLITFIRE_{flag[2:].upper().replace('-', '_')}": value for flag, value in WORKER_FLAGS.items()}
    env = variables if as_variables else None
    assert config_of("serve", *flags, env=env).workers == (("prefill", WORKER), ("decode", WORKER))
    for role in ("prefill", "decode"):
        config = config_of(role, "some/model", "--port", "9", "--kvstore", "none", "--revision", "v2", *flags, env=env)
        assert config == dataclasses.replace(WORKER, model="some/model", port=9, revision="v2")


def test_gateway_and_store_settings_arrive(config_of):
    flags = ["some/model", "--revision=v2", "--served-model-name=name", "--chat-template=text", "--host=::1"]
    flags += ["--port=1", "--grpc-port=2", "--min-prefill-tokens=0"]
    flags += ["--max-queued-requests=0", "--queue-timeout=2.5", "--drain-timeout=0"]
    limits = {"max_queued_requests": 0, "queue_timeout_s": 2.5}
    own = {"served_model_names": ("name",), "chat_template": "text", "min_prefill_tokens": 0}
    models = (ModelConfig("some/model", "v2", **own, **limits),)
    gateway = GatewayConfig(models, ModelConfig(**limits), host="::1", port=1, grpc_port=2, drain_timeout_s=0)
    stack = config_of("serve", *flags, "--kv-store-memory=1.5GB", "--prefill-workers=0", "--decode-workers=3")
    assert (stack.gateway, [role for role, _ in stack.workers]) == (gateway, ["decode"] * 3)
    assert stack.store == StoreConfig(memory_bytes=1_500_000_000)
    alone = config_of("gateway", *flags, "--prefill=none", "--decode=[::1]:3, localhost:4", "--kvstore=localhost:5")
    assert alone == dataclasses.replace(gateway, decode=("[::1]:3", "localhost:4"), kvstore=("localhost:5",))
    store = config_of("kvstore", "--host=::1", "--port=6", "--kv-store-memory=1KiB")
    assert store == StoreConfig("::1", 6, 1024, number=None)


def test_origins_and_hosts_arrive_as_browsers_send_them(config_of):
    origins = ["HTTPS://Chat.Example.com:443/", "http://localhost:3000", "http://[0::1]:80", "app://obsidian.md", "*"]
    env = {"SPLITFIRE_ALLOWED_ORIGINS": json.dumps(origins), "SPLITFIRE_ALLOWED_HOSTS": "LLM.example.com., my_box,*"}
    for config in (config_of("gateway", env=env), config_of("serve", env=env).gateway):
        assert config.allowed_origins == ("https://chat.example.com", origins[1], "http://[::1]", *origins[3:])
        assert config.allowed_hosts == ("llm.example.com", "my_box", "*")


def test_the_disk_tiers_expiry_arrives(config_of):
    assert config_of("serve").store.disk_expiry_s == 604_800
    assert config_of("kvstore", "--kv-dir-expiry=1.5").disk_expiry_s == 1.5


def test_a_flag_beats_its_variable_and_an_empty_variable_is_unset(config_of):
    env = {"SPLITFIRE_PORT": "1", "SPLITFIRE_GRPC_PORT": "", "SPLITFIRE_MODEL": "", "SPLITFIRE_KV_CACHE_MEMORY": ""}
    assert config_of("serve", "--port", "2", env=env) == config_of("serve", "--port", "2")
    assert config_of("serve", env={"SPLITFIRE_MODEL": "a/b"}).gateway.models[0].model == "a/b"


def test_the_bare_commands_name_each_other(config_of):
    gateway, prefill, decode, store = map(config_of, ("gateway", "prefill", "decode", "kvstore"))
    assert gateway.prefill == (f"{prefill.host}:{prefill.port}",)
    assert gateway.decode == (f"{decode.host}:{decode.port}",)
    assert gateway.kvstore == prefill.kvstore == decode.kvstore == (f"{store.host}:{store.port}",)
    assert len({gateway.port, gateway.grpc_port, prefill.port, decode.port, store.port} - {0}) == 5


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        ("serve --kv-cache-memory lots", 2, "64MiB"),
        ("serve --kv-store-memory -1", 2, "--kv-store-memory"),
        ("serve --port 65536", 2, "65535"),
        ("serve --decode-workers 0", 2, "--decode-workers"),
        ("serve --weights sparse", 2, "'packed', 'dense'"),
        ("serve --prot 1", 2, "--port"),
        ("serve --queue-timeout nan", 2, "--queue-timeout"),
        ("decode --drain-timeout -1", 2, "--drain-timeout"),
        ("serf", 2, "serve"),
        ("gateway --decode localhost", 1, "HOST:PORT"),
        ("gateway --decode http://localhost:1", 1, "HOST:PORT"),
        ("gateway --prefill localhost:0", 1, "--prefill"),
        ("decode --kvstore localhost:1,localhost", 1, "HOST:PORT"),
        ("kvstore --kv-dir-size 1GiB", 1, "needs --kv-dir"),
        ("kvstore --kv-dir x --kv-dir-size 0", 1, "above 0"),
        ("kvstore --kv-dir-expiry 0", 2, "above 0"),
        ("serve --allowed-origins https://a.example", 2, "JSON list"),
        ('serve --allowed-origins ["a.example"]', 2, "scheme://host"),
        ('serve --allowed-origins ["https://a.example/chat"]', 2, "no path"),
        ('serve --allowed-origins ["https://*.example"]', 2, "one whole name"),
        ("serve --allowed-hosts a.example:8000", 2, "no scheme or port"),
        ("serve --allowed-hosts ,", 2, "no host"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, status, named):
    assert named in invoke(*arguments.split()).error(status)


def test_a_gateway_needs_the_workers_that_its_model_runs_on(model_folder):
    assert "--decode needs at least one" in invoke("gateway", model_folder, "--decode", "none").error()
    embedder = resolve_model(MINILM, weights=False)
    assert "--prefill needs at least one" in invoke("gateway", embedder, "--prefill", "none").error()


def test_a_bad_variable_is_named():
    assert "SPLITFIRE_PORT" in invoke("serve", env={"SPLITFIRE_PORT": "http"}).error(2)


def test_every_command_has_help():
    assert all(name in invoke().stdout for name in COMMANDS)
    assert all(f"Usage: splitfire {name}" in invoke(name, "--help").stdout for name in COMMANDS)
    assert invoke("serve", "-tp", "2", "-h").stdout == invoke("serve", "--help").stdout


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version").stdout == f"splitfire {project['version']}\n"


@pytest.mark.parametrize(
    ("role", "config"),
    [("decode", WORKER), ("gateway", GatewayConfig(decode=("localhost:1",))), ("kvstore", StoreConfig(port=1))],
)
def test_a_child_gets_its_config_with_its_types(role, config):
    [service] = json.loads(encode_start_message([(role, config, 3)], [3]))["services"]
    assert repr(decode_config(role, service["config"])) == repr(config)


def test_the_launcher_imports_nothing_heavy():
    code = "import sys, splitfire.cli.main, splitfire.cli.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "splitfire.launcher.launcher" in loaded
    assert not {"torch", "numpy", "grpc", "huggingface_hub", "rich", "fastapi"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("0", 0), ("512", 512), ("64MiB", 64 << 20), ("1.5GB", 1_500_000_000), ("2 gib", 2 << 30), ("4Gi", 4 << 30)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "MiB", "-1MiB", "1e9", "nan", "1..5GB", "64MiBs"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@settings(derandomize=True)
@given(st.integers(0, 1 << 50))
def test_a_printed_size_can_be_typed_back(size_bytes):
    assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.05)


def test_the_addresses_that_kubernetes_injects_are_no_settings(config_of):
    env = {"SPLITFIRE_PORT": "tcp://127.0.0.1:80", "SPLITFIRE_GRPC_PORT": "tcp://127.0.0.1:81"}
    for command in ("serve", "kvstore"):
        assert config_of(command, env=env) == config_of(command)
