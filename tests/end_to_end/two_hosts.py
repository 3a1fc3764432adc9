"""Two network namespaces joined by a cable, with no way out, and both named `localhost`."""

import ctypes
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import programs

NEAR, FAR = "192.0.2.1", "192.0.2.2"
_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}


@contextmanager
def two_hosts():
    """Move this thread, and so all that it starts, to the near host. Yield a command that runs on the far one."""
    ip, libc = programs.require("ip"), ctypes.CDLL(None)
    with ExitStack() as stack:
        for name, flag in _NAMESPACES.items():
            home = stack.enter_context(Path(f"/proc/thread-self/ns/{name}").open())
            if libc.unshare(flag):
                programs.unavailable("making network namespaces needs root")
            stack.callback(libc.setns, home.fileno(), flag)
        socket.sethostname("localhost")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes))
        holder.stdout.readline()
        far = [shutil.which("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]
        subprocess.run([ip, *f"link add cable type veth peer name cable netns {holder.pid}".split()], check=True)
        for prefix, address in [([], NEAR), (far, FAR)]:
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run([*prefix, ip, *command.split()], check=True)
        yield far
