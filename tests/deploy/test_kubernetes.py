"""The manifests, against Kubernetes' schema, our own commands and each other."""

import copy
import re
from functools import reduce
from operator import getitem

import kubernetes_validate
import pytest
import yaml

from splitfire.config import DRAIN_TIMEOUT_S
from support.image import ROOT, check_command

FOLDER = ROOT / "deploy/kubernetes"
FILES = sorted(path.name for path in FOLDER.iterdir() if path.name != "kustomization.yaml")
OBJECTS = [found for name in FILES for found in yaml.safe_load_all((FOLDER / name).read_text())]
WORKLOADS = {found["metadata"]["name"]: found["spec"] for found in OBJECTS if "template" in found.get("spec", {})}
SERVICES = {found["metadata"]["name"]: found["spec"] for found in OBJECTS if found["kind"] == "Service"}
[SETTINGS] = [found["data"] for found in OBJECTS if found["kind"] == "ConfigMap"]


def container_of(name):
    return WORKLOADS[name]["template"]["spec"]["containers"][0]


def selected_by(labels):
    return {
        name for name, spec in WORKLOADS.items() if labels.items() <= spec["template"]["metadata"]["labels"].items()
    }


def config_of(name):
    container = container_of(name)
    environment = SETTINGS | {variable["name"]: variable.get("value", "1") for variable in container["env"]}
    arguments = [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in container["args"]]
    if "torchrun" not in container.get("command", ()):
        return check_command(arguments, environment)
    from torch.distributed.run import parse_args

    launch = parse_args(arguments)
    config = check_command(launch.training_script_args, environment)
    assert (launch.module, launch.training_script) == (True, "splitfire")
    assert int(launch.nnodes) * int(launch.nproc_per_node) == config.shape.ranks
    assert int(launch.nnodes) == 1 + WORKLOADS["splitfire-follower"]["replicas"]
    assert launch.master_addr == f"splitfire-leader-0.{WORKLOADS['splitfire-leader']['serviceName']}"
    return config


def test_every_object_meets_the_schema():
    version = kubernetes_validate.utils.latest_version()
    for found in OBJECTS:
        kubernetes_validate.validate(found, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS[0] | {"spec": {"clusterIp": "None"}}, version, strict=True)
    listed = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    assert sorted([*listed, "multi-host.yaml"]) == FILES


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_pod_starts_is_probed_where_it_listens_and_has_time_to_drain(name):
    pod, container, config = WORKLOADS[name]["template"]["spec"], container_of(name), config_of(name)
    assert (config.host, config.security.cluster_token) == ("0.0.0.0", "1")
    assert pod["enableServiceLinks"] is False
    assert f"USER {pod['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    sleep_s = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    assert pod["terminationGracePeriodSeconds"] > sleep_s + getattr(config, "drain_timeout_s", DRAIN_TIMEOUT_S)
    if name != "splitfire-follower":  # it has no port
        for probe in (container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
            assert (probe.get("grpc") or probe["httpGet"])["port"] == config.port


def test_each_address_is_a_headless_service_that_policies_let_through():
    gateway = config_of("splitfire-gateway")
    policies = {found["metadata"]["name"]: found["spec"] for found in OBJECTS if found["kind"] == "NetworkPolicy"}
    assert selected_by(policies["splitfire-inner"]["podSelector"]["matchLabels"]) == set(WORKLOADS)
    reached = []
    for address in (*gateway.prefill, *gateway.decode, *gateway.kvstore):
        host, port = address.split(":")
        assert SERVICES[host]["clusterIP"] == "None"
        assert {"port": int(port)} in policies["splitfire-inner"]["ingress"][0]["ports"]
        reached.append(pods := selected_by(SERVICES[host]["selector"]))
        assert {config_of(name).port for name in pods} == {int(port)}
    assert reached == [{"splitfire-prefill"}, {"splitfire-decode", "splitfire-leader"}, {"splitfire-kvstore"}]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_gpu_patch_applies_to_each_worker(role):
    overlay, name = ROOT / "deploy/kubernetes-gpu", f"splitfire-{role}"
    [patch] = yaml.safe_load((overlay / "kustomization.yaml").read_text())["patches"]
    [found] = [each for each in OBJECTS if (each["kind"], each["metadata"]["name"]) == (patch["target"]["kind"], name)]
    assert re.fullmatch(patch["target"]["name"], name)
    patched = copy.deepcopy(found)
    for change in yaml.safe_load((overlay / patch["path"]).read_text()):
        *way, last = (int(step) if step.isdecimal() else step for step in change["path"].split("/")[1:])
        parent = reduce(getitem, way, patched)
        if change["op"] == "add":
            parent.append(change["value"])
        else:
            assert last in parent
            parent[last] = change["value"]
    kubernetes_validate.validate(patched, kubernetes_validate.utils.latest_version(), strict=True)
    [container] = patched["spec"]["template"]["spec"]["containers"]
    environment = SETTINGS | {variable["name"]: variable.get("value", "1") for variable in container["env"]}
    config = check_command(container["args"], environment)
    assert (config.kv_cache_bytes, config.shape.ranks) == (
        None,
        int(container["resources"]["limits"]["nvidia.com/gpu"]),
    )
