"""Writes expected.json and disk_tier/ with the Splitfire that runs it, which must be release e711fa4.

    PYTHONPATH=tests RELEASE/.venv/bin/python -P tests/release/record.py

It needs a CPU with AVX-512 BF16, which can run every instruction set of that release on x86.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from splitfire.errors import CheckpointError
from splitfire.models.families import read_spec
from support import pinned
from support.stack import FREE_PORTS, Stack, running, wait_for


def record_models(scratch):
    for name in pinned.CHECKPOINTS:
        folder = pinned.pinned_model(name, scratch / name)
        results = {each: pinned.observe(folder, each) for each in pinned.INSTRUCTION_SETS}
        yield name, {"identity": results["portable"][0]} | {each: result for each, (_, result) in results.items()}


def record_published():
    for path in sorted(pinned.PUBLISHED.glob("*/config.json")):
        with suppress(CheckpointError):
            yield path.parent.name, read_spec(path).digest()


def record_disk_tier(model, blocks_per_caller):
    tier = pinned.FOLDER / "disk_tier"
    shutil.rmtree(tier, ignore_errors=True)
    for count, (api_key, salt) in enumerate(pinned.STORED_CALLERS, 1):
        flags = (f"--kv-dir={tier}", "--kv-cache-memory=16MiB", "--kv-store-memory=64MiB")
        env = {"SPLITFIRE_CPU_ISA": "portable"} | ({"SPLITFIRE_API_KEY": api_key} if api_key else {})
        with running("serve", str(model), *FREE_PORTS, *flags, env=env, kind=Stack) as stack:
            assert pinned.complete(stack, api_key, salt)[2] == 0
            wait_for(lambda count=count: len(list(tier.glob("*/??/*"))) == count * blocks_per_caller)


def json_lines(value, depth, indent=""):
    """JSON that is spread over lines only down to this depth."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    lines = (f'{indent} "{key}": {json_lines(each, depth - 1, indent + " ")}' for key, each in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SPLITFIRE_CACHE_DIR"] = f"{scratch}/cache"
        models = dict(record_models(Path(scratch)))
        expected = {"platform": pinned.platform_arithmetic(), "models": models, "published": dict(record_published())}
        (pinned.FOLDER / "expected.json").write_text(json_lines(expected, 3) + "\n")
        blocks = int(models[pinned.STORED_MODEL]["identity"]["block_keys"].split()[0])
        record_disk_tier(Path(scratch, pinned.STORED_MODEL), blocks)
