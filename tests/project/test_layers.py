"""Imports go down the list of layers, never up, and reach only declared libraries."""

import ast
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import splitfire

# From the top. A module belongs to the longest name that it is within, and names in one entry may import each other.
LAYERS = [
    "__main__",
    "cli",
    "bench",
    "launcher",
    "services",
    "worker",
    "distributed",
    "engine",
    "chat",
    "images",
    "grammar",
    "tokenizer",
    "lora",
    "models.decoder models.encoders.encoder",
    # These load a shard; the rest of the package reads files.
    "loading.loader loading.matching loading.reading loading.rounding loading.rounded_folder loading.encoder",
    "planning",
    "engine.policy",
    "models",
    "loading",
    "kv",
    "kernels",
    "rpc",
    "process",
    "kv.spec kv.keys",
    "telemetry host devices files sizes config errors fair_queuing v1 __init__",
]
DEPTHS = {f"splitfire.{name}": depth for depth, names in enumerate(LAYERS) for name in names.split()}
# What needs a back end or a loaded model.
COMPUTE = [
    f"splitfire.{name}"
    for name in ("worker", "distributed", "engine", "models.decoder", "loading.loader", "kernels.choice")
] + [f"splitfire.kernels.{name}.backend" for name in ("cpu", "cuda", "reference")]
TORCH_USERS = [
    "splitfire.kernels.reference",
    "splitfire.kernels.cuda",
    "splitfire.distributed.gloo",
    "splitfire.distributed.device_group",
]
FORBIDDEN = {
    "splitfire": ["transformers"],
    "splitfire.bench": ["splitfire.services", *COMPUTE],
    "splitfire.engine": ["grpc"],
    "splitfire.services.gateway": COMPUTE,
    "splitfire.services.kvstore": COMPUTE,
    "splitfire.cli.plan": COMPUTE,
}


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def depth(module):
    return DEPTHS[max((name for name in DEPTHS if within(module, name)), key=len)]


def listed(table, module, imported):
    return any(within(module, part) and within(imported, name) for part, names in table.items() for name in names)


def imports(module, source):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def is_allowed(module, imported):
    if listed(FORBIDDEN, module, imported):
        return False
    if within(imported, "torch"):
        return any(within(module, name) for name in TORCH_USERS)
    if within(imported, "triton") or within(imported, "flash_attn"):
        return within(module, "splitfire.kernels.cuda")
    if within(module, "splitfire.services") and within(imported, "splitfire.services"):
        return module.split(".")[2:3] == imported.split(".")[2:3]
    if imported.startswith("splitfire."):
        return depth(imported) >= depth(module)
    return True


def faults(module, source):
    return [f"{module} imports {name}" for name in imports(module, source) if not is_allowed(module, name)]


@pytest.fixture(scope="module")
def sources():
    root = Path(splitfire.__file__).parent
    paths = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    return {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path.read_text()
        for path in paths
        if path.suffix == ".py"
    }


def test_the_package_keeps_to_its_layers(sources):
    assert {module.split(".")[1] for module in sources} == {name.split(".")[1] for name in DEPTHS}
    assert [fault for module, source in sources.items() for fault in faults(module, source)] == []


def test_the_gateway_and_the_store_load_no_back_end():
    """Not through other modules either. The gateway reads config.json, and so imports every family and layer."""
    code = (
        "import sys, splitfire.services.gateway.main, splitfire.services.kvstore.main;"
        "from splitfire.models.families import decoder_families; decoder_families(); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "splitfire.models.layers.moe" in loaded
    assert [module for module in loaded if any(within(module, name) for name in ("torch", *COMPUTE))] == []


def test_a_plain_install_has_all_that_is_imported(sources):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    provided = {
        module for module, owners in packages_distributions().items() if declared & set(map(canonicalize_name, owners))
    }
    imported = {name.split(".")[0] for module, source in sources.items() for name in imports(module, source)}
    assert imported - provided - sys.stdlib_module_names - {"triton", "flash_attn", "mooncake"} == {
        "splitfire"
    }  # of extras


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("splitfire.kv.keys", "from splitfire.rpc import server"),
        ("splitfire.kv.keys", "from .. import engine"),
        ("splitfire.kernels.cpu.layout", "from splitfire.models.shard import Shard"),
        ("splitfire.models.layers.mlp", "from splitfire.planning import memory"),
        ("splitfire.planning.memory", "from splitfire.loading.loader import Weights"),
        ("splitfire.config", "import splitfire.kv.keys"),
        ("splitfire.services.prefill.main", "from ..decode.main import run"),
        ("splitfire.services.gateway.main", "from splitfire.engine import runner"),
        ("splitfire.engine.runner", "import grpc.aio"),
        ("splitfire.kernels.cpu.backend", "def late():\n    import torch"),
        ("splitfire.kernels.reference.backend", "from transformers import AutoModel"),
    ],
)
def test_each_kind_of_breach_is_seen(module, source):
    assert len(faults(module, source)) == 1
