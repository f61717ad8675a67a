"""One stack with everything on: keys, mutual TLS, OTLP and the most talkative logs."""

import json
from functools import partial
from pathlib import Path

import grpc
import pytest

from support.certificates import Authority, tls_flags
from support.collector import Collector
from support.stack import Stack, fetch, serve


class SecuredStack(Stack):
    keys = ("MARKED-key-a", "MARKED-key-b", "MARKED-key-in-file")
    token = "MARKED-token"

    def __init__(self, authority, identity, process, log_path):
        super().__init__(process, log_path)
        self.authority = authority
        self._identity = identity

    def fetch(self, path, body=None, key=keys[0], **headers):
        bearer = {"authorization": f"Bearer {key}"} if key else {}
        return fetch(self.url + path, body, bearer | headers, self.authority.context())

    def complete(self, prompt, key=keys[0], max_tokens=3, **headers):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        status, completion = self.fetch("/v1/completions", body, key, **headers)
        assert status == 200, completion
        return json.loads(completion)

    def status(self):
        return json.loads(self.fetch("/status")[1])

    def channel(self, address=None, certified=False):
        paths = [self.authority.path] + [self._identity.tls_key, self._identity.tls_cert] * certified
        credentials = grpc.ssl_channel_credentials(*(Path(path).read_bytes() for path in paths))
        return grpc.secure_channel(address or self.grpc_address, credentials)


@pytest.fixture(scope="module")
def collector(secured):
    return secured.collector


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    authority = Authority(folder)
    identity, keys = authority.issue(), SecuredStack.keys
    (folder / "keys").write_text(f"# the third tenant\n{keys[2]}\n")
    flags = ["--api-key", *keys[:2], f"--api-key-file={folder / 'keys'}", *tls_flags(identity), "--decode-workers=2"]
    flags += ["--prefill-pp=2"]  # its second rank reaches the store by itself
    flags += ["--kv-cache-memory=64MiB", "--kv-store-memory=64MiB", "--max-model-len=1024"]
    with Collector() as collector:
        env = collector.variables("grpc") | {
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
            "SPLITFIRE_CLUSTER_TOKEN": SecuredStack.token,
            "SPLITFIRE_LOG_FORMAT": "json",
            "SPLITFIRE_LOG_LEVEL": "debug",
        }
        with serve(*flags, env=env, kind=partial(SecuredStack, authority, identity)) as stack:
            stack.collector = collector
            yield stack
