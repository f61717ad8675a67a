"""Every flag of release 0.1.0 still takes effect, and so does its variable."""

import pytest

from splitfire.cli.commands import build_cli
from support.cli import invoke

# Each has a value that is not its default. Those that need a file are in test_credentials.py and tests/secured too.
MODEL = "--revision=v2 --drain-timeout=3"
GATEWAY = """--host=::1 --port=1 --grpc-port=2 --served-model-name=m --chat-template={{x}} --tool-call-parser=hermes
--min-prefill-tokens=5 --max-queued-requests=6 --queue-timeout=7 --api-key=k"""
STEP = "--max-model-len=512 --max-num-seqs=7 --max-num-batched-tokens=96 --gpu-memory-utilization=0.5 --weights=dense"
KERNELS = "--device=cpu --kernels=reference --attention-backend=flash-attn --threads=3"
WORKER = f"""{STEP} {KERNELS} --kv-cache-memory=64MiB --kv-transport=grpc --speculate=ngram --weight-cache-size=0
--tensor-parallel-size=2 --pipeline-parallel-size=2 --enable-expert-parallel"""
STORE = "--kv-store-memory=1GB --kv-dir=kv"
ALONE = "--host=::1 --port=1"
SERVICES = {
    "serve": f"""{MODEL} {GATEWAY} {WORKER} {STORE} --prefill-workers=0 --decode-workers=2 --kv-stores=2
    --prefill-tp=2 --prefill-pp=2 --decode-tp=2 --decode-pp=2""",
    "gateway": f"{MODEL} {GATEWAY} --prefill=none --decode=localhost:1 --kvstore=none",
    "prefill": f"{MODEL} {WORKER} {ALONE} --kvstore=none",
    "decode": f"{MODEL} {WORKER} {ALONE} --kvstore=none",
    "kvstore": f"{STORE} {ALONE} --kv-transport=mooncake --kv-stores=2",
}
FILES = "--cluster-token-file=t --tls-cert=c --tls-key=k --tls-ca=a"
PARSED = {
    "serve": f"{FILES} --api-key-file=k --kv-dir-size=1GiB",
    "gateway": f"{FILES} --api-key-file=k",
    "prefill": FILES,
    "decode": FILES,
    "kvstore": f"{FILES} --kv-dir-size=1GiB",
    "plan": f"{STEP} --revision=v2 --gpus=2xH100 --json",
    "doctor": f"{KERNELS} --weights=dense",
    "chat": "--host=::1 --grpc-port=2 --api-key=k --tls --system=s --temperature=0 --max-tokens=3",
    "bench": """--url=http://localhost:1 --model=m --api-key=k --api=chat --requests=3 --concurrency=2 --rate=2
    --prompt-tokens=5 --output-tokens=6 --trace=t --trace-block-tokens=64 --trace-speed=2 --no-ignore-eos --seed=1
    --max-first-token-ms=5 --max-gap-ms=6 --timeout-s=7 --json=j.json --plot=p.png""",
    "pack": "--revision=v2",
}


def as_variable(word):
    flag, _, value = word.partition("=")
    name = flag.removeprefix("--").removeprefix("no-").upper().replace("-", "_")
    return {f"SPLITFIRE_{name}": value or ("0" if flag.startswith("--no-") else "1")}


@pytest.mark.parametrize("command", SERVICES)
def test_a_services_flag_reaches_its_config(config_of, command):
    default = config_of(command)
    for word in SERVICES[command].split():
        assert default != config_of(command, word) == config_of(command, env=as_variable(word)), word


@pytest.mark.parametrize("command", PARSED)
def test_the_other_flags_are_parsed(monkeypatch, command):
    parser = build_cli([command]).commands[command]
    required = {"plan": ["a/b"], "pack": ["a/b", "out"]}.get(command, [])

    def parse(*words, env=None):
        with monkeypatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            return parser.make_context(command, [*required, *words], resilient_parsing=True).params

    for word in PARSED[command].split():
        assert parse() != parse(word) == parse(env=as_variable(word)), word


def test_the_variables_without_a_flag_are_known(config_of, tmp_path):
    values = {"CACHE_DIR": str(tmp_path), "CPU_ISA": "portable", "RANK_TRANSPORT": "gloo", "LOG_LEVEL": "debug"}
    values |= {"LOG_FORMAT": "json", "CLUSTER_TOKEN": "sesame", "MODEL": "a/b"}
    env = {f"SPLITFIRE_{name}": value for name, value in values.items()}
    worker = config_of("decode", env=env)
    assert (worker.model, worker.security.cluster_token) == ("a/b", "sesame")
    assert invoke("serve", env=env).status == 0
