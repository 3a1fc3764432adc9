"""What the Dockerfile must agree with. No test builds it."""

import re
import tomllib

import yaml

from tests.helm.rendering import CHART, ROOT

DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_context_is_all_that_the_distribution_is_made_from():
    copied = {name for line in re.findall(r"^COPY (.+)$", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]}
    allowed = set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    linked = [path.resolve().name for path in (ROOT / "lockstep").iterdir() if path.is_symlink()]
    needed = {"lockstep", *linked, *PROJECT["project"]["license-files"], PROJECT["project"]["readme"]}
    assert copied == allowed == needed | {"pyproject.toml", "constraints.txt"}


def test_the_chart_and_the_image_agree_on_versions_and_the_user():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["project"]["version"]
    assert f"ARG RAY_VERSION={VALUES['rayService']['rayVersion']}\n" in DOCKERFILE
    assert "USER {runAsUser}:{runAsGroup}\n".format(**VALUES["podSecurityContext"]) in DOCKERFILE
