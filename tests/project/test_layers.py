"""Imports go down the list of layers, never up, and reach only declared libraries."""

import ast
import os
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import splitfire

TENSOR_LAYERS = ["worker", "engine", "model", "weights", "kernels"]
LAYERS = ["__main__", "cli", "bench", "services", *TENSOR_LAYERS, "rpc", "scheduling", "text", "spec"]
BASE = ["telemetry", "host", "devices", "config", "errors", "v1", "__init__"]  # these may import each other
DEPTHS = {name: depth for depth, name in enumerate(LAYERS)} | dict.fromkeys(BASE, len(LAYERS))
TORCH_USERS = [
    "splitfire.kernels.reference",
    "splitfire.kernels.cuda",
    "splitfire.distributed.gloo",
    "splitfire.distributed.device_group",
]
FORBIDDEN = {
    "splitfire": ["transformers"],
    "splitfire.bench": ["splitfire.services", *(f"splitfire.{name}" for name in TENSOR_LAYERS)],
    "splitfire.engine": ["grpc"],
    "splitfire.services.gateway": [f"splitfire.{name}" for name in TENSOR_LAYERS],
    "splitfire.services.kvstore": [f"splitfire.{name}" for name in TENSOR_LAYERS],
}


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def imports(module, source):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def is_allowed(module, imported):
    if any(within(module, part) and within(imported, name) for part, names in FORBIDDEN.items() for name in names):
        return False
    if within(imported, "torch"):
        return any(within(module, name) for name in TORCH_USERS)
    if within(imported, "triton") or within(imported, "flash_attn"):
        return within(module, "splitfire.kernels.cuda")
    if within(module, "splitfire.services") and within(imported, "splitfire.services"):
        return module.split(".")[2:3] == imported.split(".")[2:3]
    if imported.startswith("splitfire."):
        return DEPTHS[imported.split(".")[1]] >= DEPTHS[module.split(".")[1]]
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
    assert {module.split(".")[1] for module in sources} == set(DEPTHS)
    assert [fault for module, source in sources.items() for fault in faults(module, source)] == []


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
