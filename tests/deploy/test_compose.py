"""compose.yaml as Compose reads it, and its commands as processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from splitfire.config import DRAIN_TIMEOUT_S
from support.image import ROOT, check_command, image_environment
from support.network import private_network
from support.stack import COMMAND, MODEL, START_LIMIT_S, fetch, wait_for

ROLES = ("gateway", "prefill", "decode", "kvstore")


def read_project(*files, **variables):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(program[0]) or subprocess.run([*program, "version"], capture_output=True).returncode:
        pytest.skip("needs docker-compose, which conda-forge has")
    outcome = subprocess.run(
        [*program, "--env-file", os.devnull, *(f"--file={ROOT / file}" for file in files), "config", "--format=json"],
        env={name: os.environ[name] for name in ("PATH", "HOME")} | variables,
        capture_output=True,
        text=True,
    )
    assert (outcome.returncode, outcome.stderr) == (0, "")  # an unset variable would bring a warning
    return json.loads(outcome.stdout)["services"]


def test_ports_are_on_loopback_and_what_is_mounted_exists():
    services = read_project("compose.yaml")
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert mounts and [mount["source"] for mount in mounts if not Path(mount["source"]).exists()] == []
    for role in ("prefill", "decode"):
        assert not {"ports", "container_name"} & set(services[role])  # either would forbid --scale
    for role in ROLES:
        assert int(services[role]["stop_grace_period"].removesuffix("s")) > DRAIN_TIMEOUT_S
        check_command(services[role]["command"], services[role]["environment"])


def test_stores_are_told_how_many_share_their_volume():
    store = read_project("compose.yaml", SPLITFIRE_KV_STORES="3")["kvstore"]
    assert (store["scale"], store["environment"]["SPLITFIRE_KV_STORES"]) == (3, "3")
    check_command(store["command"], store["environment"])


def test_the_gpu_override_gives_each_role_its_own_device():
    services = read_project("compose.yaml", "compose.gpu.yaml")
    workers = [services["prefill"], services["decode"]]
    devices = [worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for worker in workers]
    assert devices == [["0"], ["1"]]
    assert [services[role]["build"]["target"] for role in ROLES] == ["cpu", "cuda", "cuda", "cpu"]
    assert {"cpu", "cuda"} <= set(re.findall(r"^FROM \S+ AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))


@pytest.mark.usefixtures("model_folder")  # the network has no way out
def test_its_commands_serve_with_two_decode_workers(tmp_path):
    services = read_project("compose.yaml", SPLITFIRE_MODEL=MODEL, SPLITFIRE_KV_CACHE_MEMORY="64MiB")

    def environment(service):
        """The caches stay the tests' own, and the other volumes are folders."""
        given = image_environment() | service["environment"]
        kept = {name: value for name, value in given.items() if value and not value.startswith("/cache/")}
        return {name: re.sub(r"^/(?=secrets/|kv$)", f"{tmp_path}/", value) for name, value in kept.items()}

    with private_network(tmp_path) as network:
        containers = [(role, network.add_host()) for role in (*ROLES, "decode")]
        for name in ROLES:
            network.name(name, *(host for role, host in containers if role == name))

        def is_healthy(role, host):
            kind, program, *arguments = services[role]["healthcheck"]["test"]
            assert (kind, program) == ("CMD", "python")
            return network.start(host, [sys.executable, *arguments], environment(services[role])).process.wait() == 0

        assert not is_healthy(*containers[0])
        commands = [
            network.start(host, [*COMMAND, *services[role]["command"]], environment(services[role]))
            for role, host in containers
        ]
        [scrape] = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
        url = "http://" + scrape["static_configs"][0]["targets"][0].replace("gateway", containers[0][1].address)

        def ready():
            assert [command.process.poll() for command in commands] == [None] * 5
            with suppress(ConnectionError):
                return [
                    entry for entry in json.loads(fetch(f"{url}/status")[1])["services"] if entry["state"] == "ready"
                ]

        wait_for(lambda: len(ready() or ()) == 5, START_LIMIT_S)
        assert all(is_healthy(*container) for container in containers)
        status, reply = fetch(f"{url}/v1/completions", {"prompt": "One, two, three. " * 20, "max_tokens": 4})
        assert status == 200, reply
        decoders = [entry for entry in ready() if entry["role"] == "decode"]
        assert sum(entry["kv_tokens_received"] for entry in decoders) >= 100
        assert {entry["transport"] for entry in decoders} == {"grpc"}
        assert fetch(f"{url}/metrics")[0] == 200
        assert (tmp_path / "secrets/cluster-token").stat().st_mode & 0o077 == 0

        for command in commands:
            command.process.terminate()
        assert [command.process.wait(60) for command in commands] == [0] * 5
        assert len(list(tmp_path.glob("kv/*/*/*"))) >= 3
