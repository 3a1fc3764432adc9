"""A real Prometheus on loopback, and the queries that deploy/monitoring ships."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.ingress.serving import wait_until
from tests.programs import require

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
ALERTS = MONITORING / "alerts.yaml"


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def dashboard_queries(model):
    """Return each panel's queries by its title, with the variables filled in as Grafana would."""

    def filled(query):
        query = query.replace('"$model"', json.dumps(model))
        return query.replace("$__rate_interval", "1m").replace("$__range", "1h")

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return {one["title"]: [filled(target["expr"]) for target in one["targets"]] for one in panels if "targets" in one}


@contextlib.contextmanager
def prometheus(folder, targets, key):
    """Yield a function from an instant query to its results."""
    job = {"job_name": "lockstep", "authorization": {"credentials": key}, "static_configs": [{"targets": targets}]}
    config = {"global": {"scrape_interval": "500ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [require("prometheus"), "--config.file=config.yaml", "--storage.tsdb.path=data"]
    with (
        subprocess.Popen([*command, f"--web.listen-address={address}", "--log.level=warn"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as http,
    ):

        def is_ready():
            assert process.poll() is None, "Prometheus has exited"
            with contextlib.suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        def query(text):
            body = http.get("/api/v1/query", params={"query": text}).json()
            assert body["status"] == "success", (text, body)
            return body["data"]["result"]

        try:
            wait_until(is_ready, 60)
            yield query
        finally:
            process.kill()
