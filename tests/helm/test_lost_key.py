"""Real upgrades against a real API server, since the chart has to look at what is running."""

import os
import subprocess

import pytest

from tests.helm.api_server import api_server
from tests.helm.rendering import CHART, environment, pods, render
from tests.helm.test_api_server import _rayservice_crd, _read
from tests.programs import require


def test_an_upgrade_that_loses_the_key_is_refused_unless_it_asks_to_be_open(tmp_path):
    with api_server(tmp_path) as server:
        server.define(_read(_rayservice_crd()))

        def upgrade(name, *values):
            command = [require("helm"), "upgrade", "--install", name, CHART, *server.helm_flags]
            variables = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
            flags = [f"--set={value}" for value in values]
            done = subprocess.run([*command, *flags], env=variables, capture_output=True, text=True, timeout=120)
            return done.stderr if done.returncode else "done"

        assert upgrade("plain", "mode=deployment", "secrets.apiKey.value=a") == "done"
        assert upgrade("ray", "secrets.apiKey.existingSecret=keys") == "done"
        for name in ("plain", "ray"):
            assert "has an API key, and this upgrade has none" in upgrade(name, "mode=rayService")
        assert upgrade("ray", "settings.allow-keyless=true") == "done"
        assert upgrade("ray", "mode=rayService") == "done"

        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "env"}, "stringData": {"API_KEY": "a"}}
        server.create(secret, "default", dry_run=False).raise_for_status()
        source = "envFrom[0].secretRef.name=env"
        assert upgrade("plain", "mode=deployment", source, "envFrom[0].prefix=VLLM_") == "done"
        assert "has an API key, and this upgrade has none" in upgrade("plain", "mode=deployment", source)


@pytest.mark.parametrize("role", ["head", "worker"])
def test_a_grpc_message_is_bounded_before_its_key_is_checked(role):
    pod = pods(render({"grpc": {"enabled": True}}))[role]
    assert environment(pod)["RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"] == str(64 * 2**20)
