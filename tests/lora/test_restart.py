"""A gateway that `serve` restarts, while the folder of a model or of an adapter is broken."""

import json
import os
import shutil
import signal
from contextlib import suppress

from support.embedders import post
from support.stack import FREE_PORTS, START_LIMIT_S, Stack, fetch, running, serve, wait_for

SMALL = {"kv-cache-memory": "16MiB", "kv-store-memory": "16MiB", "prefill-workers": 0, "enable-lora": True}


def answer(stack, model):
    """The status, and the completion or the error's message. It is None while there is no gateway."""
    with suppress(OSError):
        status, body = post(
            stack, "/v1/completions", model=model, prompt=[5, 6, 7], temperature=0, logprobs=0, max_tokens=4
        )
        return status, body.get("choices") or body["error"]["message"]
    return None


def restart_gateway(stack):
    pid = stack.service("gateway")["pid"]
    os.kill(pid, signal.SIGKILL)

    def is_back():
        with suppress(OSError):
            return (own := stack.service("gateway"))["pid"] != pid and own["state"] == "ready"

    wait_for(is_back, START_LIMIT_S)


def test_a_broken_folder_stops_no_other_model(base, adapters, tmp_path):
    one, two, sql = (
        shutil.copytree(source, tmp_path / name)
        for source, name in ((base, "one"), (base, "two"), (adapters["sql"], "sql"))
    )
    models = [
        {"model": str(one), "served-model-name": "one", "lora-modules": [f"sql={sql}", f"few={adapters['few']}"]},
        {"model": str(two), "served-model-name": "two", "lora-modules": [f"poems={adapters['poems']}"]},
    ]
    (config := tmp_path / "c.yaml").write_text(json.dumps(SMALL | {"models": models}))
    with running("serve", "--config", config, *FREE_PORTS, kind=Stack) as stack:
        expected = {name: answer(stack, name) for name in ("one", "two", "sql", "few", "poems")}
        assert {status for status, _ in expected.values()} == {200} and expected["sql"] != expected["one"]

        (sql / "adapter_model.safetensors").write_bytes(b"cut")
        (two / "tokenizer.json").write_text("{")
        restart_gateway(stack)
        assert [answer(stack, name) for name in ("one", "two", "few")] == [expected[n] for n in ("one", "two", "few")]
        wait_for(lambda: answer(stack, "poems") == expected["poems"])
        status, message = answer(stack, "sql")
        assert status == 503 and "'sql' is not loaded" in message
        assert stack.log().count("an adapter is left out") == 1 and "adapter_model.safetensors" in stack.log()

        shutil.copy(adapters["sql"] / "adapter_model.safetensors", sql)
        wait_for(lambda: answer(stack, "sql") == expected["sql"])


def test_the_only_model_is_unavailable_until_a_worker_gives_its_files(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    with serve("--served-model-name=m", "--prefill-workers=0", "--kv-cache-memory=16MiB", model=folder) as stack:
        expected, decode, gateway = answer(stack, "m"), stack.service("decode"), stack.service("gateway")
        folder.rename(tmp_path / "moved")
        os.kill(decode["pid"], signal.SIGSTOP)
        try:
            os.kill(gateway["pid"], signal.SIGKILL)
            wait_for(lambda: stack.log().count("listening") == 2)
            assert [answer(stack, name)[0] for name in ("m", None, "other")] == [503, 503, 404]
            paths = ("/health", "/v1/models", "/metrics")
            assert [fetch(stack.url + path)[0] for path in paths] == [503, 503, 200]
        finally:
            os.kill(decode["pid"], signal.SIGCONT)
        wait_for(lambda: answer(stack, "m") == expected)
        assert expected[0] == 200
