"""The CPU image, built from the Dockerfile, runs compose.yaml's services and its own default command."""

import json
import shutil
import subprocess
from contextlib import suppress

import pytest

from splitfire.config import DEFAULT_MODEL
from splitfire.loading.source import resolve_model
from support.compose import ROLES, read_project, tls_settings
from support.containers import Engine
from support.image import DEFAULT_REVISION
from support.image_build import built_image
from support.network import private_network
from support.stack import START_LIMIT_S, fetch, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

QUESTION = "Answer in one short sentence, with no further remarks. " * 4 + "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 16, "temperature": 0}
SMALL = {"SPLITFIRE_KV_CACHE_MEMORY": "128MiB", "SPLITFIRE_KV_STORE_MEMORY": "128MiB"}


@pytest.fixture(scope="module")
def image():
    with built_image() as image:
        yield image


@pytest.fixture(scope="module")
def volumes(image, tmp_path_factory):
    """The folder of the volumes. `models` has the default model, since the containers have no way out."""
    folder = tmp_path_factory.mktemp("volumes")
    models = Engine(image, None, folder).volume("models", "/cache")
    [cached] = {resolve_model(DEFAULT_MODEL, revision).parents[1] for revision in (None, DEFAULT_REVISION)}
    shutil.copytree(cached, models / "huggingface/hub" / cached.name, ignore=shutil.ignore_patterns("blobs"))
    subprocess.run(["chown", "--recursive", image.config["User"], models / "huggingface"], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def engine(image, volumes, tmp_path):
    with private_network(tmp_path) as network:
        yield Engine(image, network, volumes)


def start_project(engine, services):
    hosts = {role: engine.network.add_host() for role in ROLES}
    for role, host in hosts.items():
        engine.network.name(role, host)
    return {role: engine.start(services[role], host) for role, host in hosts.items()}


def check_serving(containers, url, **request):
    """Waits for every service, and has the model answer through prefill on the native kernels."""

    def statuses():
        assert [container.process.poll() for container in containers] == [None] * len(containers)
        with suppress(ConnectionError):
            services = json.loads(fetch(f"{url}/status", **request)[1])["services"]
            return [entry["state"] for entry in services] == ["ready"] * 4 and {each["role"]: each for each in services}

    wait_for(statuses, 2 * START_LIMIT_S)
    status, completion = fetch(f"{url}/v1/chat/completions", CHAT, **request)
    assert status == 200, completion
    assert "Paris" in json.loads(completion)["choices"][0]["message"]["content"]
    services = statuses()
    assert services["decode"]["kv_tokens_received"] > 0
    assert all(services[role]["kernels"].startswith("native") for role in ("prefill", "decode"))
    return services


def test_compose_with_no_settings_serves_and_keeps_no_kv_on_disk(engine, tmp_path):
    containers = start_project(engine, read_project(tmp_path))
    assert not containers["gateway"].is_healthy()
    check_serving(containers.values(), f"http://{containers['gateway'].host.address}:8000")
    assert all(wait_for(container.is_healthy) for container in containers.values())
    assert containers["decode"].execute("id", "-u").stdout == "10001\n"
    assert "Read-only" in containers["decode"].execute("touch", "/var/tmp/file").stderr
    assert [container.stop() for container in containers.values()] == [0] * 4
    assert list(engine.volume("kv", "/kv").iterdir()) == []


def test_compose_serves_with_keys_mutual_tls_and_the_disk_tier(engine, tmp_path):
    settings, tls = tls_settings(tmp_path, *ROLES, "192.0.2.1")
    (keys := tmp_path / "keys").write_text("only-for-this-test\n")
    settings |= {"SPLITFIRE_API_KEY_FILE": str(keys), "SPLITFIRE_KV_DIR": "kv"}
    containers = start_project(engine, read_project(tmp_path, **SMALL, **settings))
    url = f"https://{containers['gateway'].host.address}:8000"
    check_serving(containers.values(), url, tls=tls, headers={"Authorization": "Bearer only-for-this-test"})
    assert fetch(f"{url}/v1/chat/completions", CHAT, tls=tls)[0] == 401
    assert all(wait_for(container.is_healthy) for container in containers.values())
    assert [container.stop() for container in containers.values()] == [0] * 4
    assert list(engine.volume("kv", "/kv").glob("*/*/*"))
    shutil.rmtree(engine.volume("kv", "/kv"))


def test_a_key_file_that_only_its_owner_can_read_stops_the_gateway(engine, tmp_path):
    (keys := tmp_path / "keys").write_text("only-for-this-test\n")
    keys.chmod(0o600)
    service = read_project(tmp_path, SPLITFIRE_API_KEY_FILE="./keys")["gateway"]
    gateway = engine.start(service, engine.network.add_host())
    assert gateway.process.wait(START_LIMIT_S) == 2
    assert "SPLITFIRE_API_KEY_FILE" in gateway.log() and "is not readable" in gateway.log()


def test_the_default_command_serves(engine):
    models = {"type": "volume", "source": "models", "target": "/cache"}
    service = {"environment": SMALL, "volumes": [models], "tmpfs": ["/tmp"], "read_only": True}
    container = engine.start(service, engine.network.add_host())
    url = f"http://{container.host.address}:8000"
    assert check_serving([container], url)["decode"]["transport"] == "shm"
    assert fetch(f"{url}/v1/models", headers={"Host": "rebound.example"})[0] == 403
    assert container.stop() == 0
