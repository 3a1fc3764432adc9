"""A cluster as an operator starts it, with `ray start` and a token, and Ray's own command-line clients."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from lockstep.deploy.runtime.local_ray import free_ports, private_environment
from tests.server import Server, wait_for

BIN = Path(sys.executable).parent

_OBJECT_STORE_BYTES = 80 * 2**20
_NODE = """
import signal, sys
from ray._private import node, parameter
head, address, size = sys.argv[1:]
options = parameter.RayParams(gcs_address=head, node_ip_address=address, num_cpus=1, object_store_memory=int(size))
running = node.Node(options)
print("Ray runtime started")
signal.pause()
"""


class RayCluster:
    def __init__(self, environment: dict[str, str], *, haproxy: bool) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
        self.environment = environment | private_environment(self.folder, environment)
        self.environment |= {"RAY_TMPDIR": str(self.folder), "RAY_SERVE_ENABLE_HA_PROXY": str(int(haproxy))}
        self.environment["PATH"] = f"{BIN}:{environment['PATH']}"
        del self.environment["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]
        self._gcs_port, self._dashboard_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self._dashboard_port}"
        token = {"authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        self.http = httpx.Client(base_url=self.url, headers=token, timeout=60, trust_env=False)
        self._nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in self._nodes:
            node.wait()
        self.http.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self, cpus, address="127.0.0.1"):
        self.address = f"{address}:{self._gcs_port}"
        flags = f"--node-ip-address={address} --num-cpus={cpus} --object-store-memory={_OBJECT_STORE_BYTES} "
        flags += f"--port={self._gcs_port} --dashboard-port={self._dashboard_port} "
        flags += f"--dashboard-agent-listen-port={free_ports(1)[0]} --min-worker-port=0 --max-worker-port=0"
        self._start([BIN / "ray", "start", "--head", "--block", "--disable-usage-stats", *flags.split()])

    def start_node(self, prefix, address):
        """Add one CPU, behind a command that runs another. With the private settings `ray start` adds no nodes."""
        self._start([*prefix, sys.executable, "-c", _NODE, self.address, address, str(_OBJECT_STORE_BYTES)])

    def _start(self, command):
        log, environment = self.folder / f"node{len(self._nodes)}.log", self.environment | {"PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            node = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=output, stderr=output)
        self._nodes.append(node)
        wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), "ray start", 120)
        assert node.poll() is None, log.read_text()

    def processes(self):
        roots = [psutil.Process(node.pid) for node in self._nodes if node.poll() is None]
        return [process for root in roots for process in [root, *root.children(recursive=True)]]

    def named(self, *names):
        """Return the processes whose command lines hold any of `names`."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] * any(name in " ".join(process.cmdline()) for name in names)
        return found

    def run(self, program, *arguments):
        done = subprocess.run([BIN / program, *arguments], env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submission(self, name, *options):
        """Return the start of a command that submits a job, and prints its log until it ends."""
        return [str(BIN / "ray"), "job", "submit", f"--address={self.url}", f"--submission-id={name}", *options, "--"]

    def serve_as_job(self, name, flags, command=("lockstep",), options=()):
        return Server(
            *flags.split(), command=[*self.submission(name, *options), *command], environment=self.environment
        )

    def wait_until_freed(self):
        def is_free():
            groups = self.http.get("/api/v0/placement_groups").json()["data"]["result"]["result"]
            assert groups
            left = self.named("ray::Worker", "ray::Serve", "ray::Custodian", "ray::ProxyActor", "haproxy")
            return not left and all(group["state"] == "REMOVED" for group in groups)

        wait_for(is_free, "every actor and placement group to go", 120)
