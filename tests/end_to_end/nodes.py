"""A Ray cluster of several nodes on this machine, in a process of its own. Run as a script, it obeys stdin."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


class Nodes:
    """It starts with a head that has no CPUs."""

    def __init__(self, environment):
        from lockstep.deploy.runtime.local_ray import private_environment

        self.folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))
        self.environment = environment | private_environment(self.folder, environment)
        self.environment |= {"RAY_TMPDIR": str(self.folder), "RAY_SERVE_ENABLE_HA_PROXY": "0"}
        # Ray gives up on a lost head or node sooner than by default.
        self.environment |= {"RAY_gcs_rpc_server_reconnect_timeout_s": "10", "RAY_health_check_period_ms": "200"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, __file__], env=self.environment, **pipes)
        self.address, head = self.answer()
        self.raylets = [psutil.Process(int(head))]

    def answer(self):
        return next(line for line in self.process.stdout if line.startswith("answer ")).split()[1:]

    def add(self):
        """Add a node with one CPU."""
        print("add", file=self.process.stdin, flush=True)
        self.raylets.append(psutil.Process(int(self.answer()[0])))

    def raylet_of(self, pid):
        return next(parent for parent in psutil.Process(pid).parents() if parent in self.raylets)

    def remove(self, raylet):
        """Kill a node and all that runs on it, with no warning to any."""
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def remove_head(self):
        self.remove(self.raylets[0])
        next(child for child in psutil.Process(self.process.pid).children() if child.name() == "gcs_server").kill()

    def close(self):
        self.remove(psutil.Process(self.process.pid))
        self.process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def main():
    from ray.cluster_utils import Cluster

    def raylet(node):
        return node.all_processes["raylet"][0].process.pid

    small = {"object_store_memory": 80 * 2**20, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    print("answer", cluster.address, raylet(cluster.head_node), flush=True)
    for _ in sys.stdin:
        print("answer", raylet(cluster.add_node(num_cpus=1, wait=False, **small)), flush=True)


if __name__ == "__main__":
    main()
