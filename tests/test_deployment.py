"""What can be held of the deployment files and the declared dependencies without a cluster."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from engine.config import ServerConfig

ROOT = Path(__file__).parents[1]
PACKAGES = ("dispatch", "engine", "launch", "stages")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported():
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                yield from (name.partition(".")[0] for name in names)


def test_every_direct_import_is_declared():
    extras = (
        v for k, v in PROJECT["optional-dependencies"].items() if k not in ("dev", "benchmarks")
    )
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in extra)]
    declared, owners = (
        {canonicalize_name(Requirement(r).name) for r in lines},
        packages_distributions(),
    )

    foreign = set(imported()) - {*PACKAGES, *sys.stdlib_module_names}

    assert [m for m in foreign if declared.isdisjoint(map(canonicalize_name, owners[m]))] == []


def test_libraries_whose_private_names_are_used_are_capped_at_the_tested_minor():
    wanted = {r.name: r.specifier for r in map(Requirement, PROJECT["dependencies"])}
    for name in ("ray", "diffusers"):
        pinned = re.search(
            rf"^{name}==((\d+)\.(\d+).*)", (ROOT / "constraints.txt").read_text(), re.M
        )
        assert pinned[1] in wanted[name] and f"{pinned[2]}.{int(pinned[3]) + 1}" not in wanted[name]


def test_the_kuberay_manifest_leaves_nothing_to_defaults_that_would_fail():
    cluster, _ = yaml.safe_load_all((ROOT / "deploy" / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [group["template"]["spec"] for group in groups]
    user = int(re.search(r"--uid (\d+)", (ROOT / "Dockerfile").read_text())[1])

    for pod in pods:
        assert pod["securityContext"]["fsGroup"] == user
        assert pod["containers"][0].keys() >= {"readinessProbe", "livenessProbe"}
        assert all("HF_TOKEN" in [v["name"] for v in part["env"]] for part in pod["containers"])
    [_, server] = pods[0]["containers"]
    settings = {v["name"][9:].lower() for v in server["env"] if v["name"].startswith("TRIPTYCH_")}
    assert server["args"] == ["serve"] and settings < ServerConfig.model_fields.keys()
    assert pods[0]["terminationGracePeriodSeconds"] > ServerConfig().grace
