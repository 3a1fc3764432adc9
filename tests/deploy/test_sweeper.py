"""Real signals to a process that owns a home folder, and has a child there in another session, as HAProxy is."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.server import is_running, wait_for

OWNER = """
import os, subprocess, sys
from lockstep.deploy.runtime.sweeper import swept
with swept(sys.argv[1]):
    os.environ["HOME"] = sys.argv[1]
    print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("end", [signal.SIGHUP, signal.SIGKILL, None])
def test_however_the_owner_ends_its_processes_and_folder_go_and_no_others(tmp_path, end):
    (home := tmp_path / "home").mkdir()
    (home / "log").write_text("text")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["cat"], env=os.environ | {"HOME": f"{home}2"}, cwd=home, **pipes) as bystander,
        subprocess.Popen([sys.executable, "-c", OWNER, home], process_group=0, **pipes) as owner,
    ):
        child = psutil.Process(int(owner.stdout.readline()))
        assert is_running(child)
        if end:
            os.killpg(owner.pid, end)
        owner.stdin.close()
        wait_for(lambda: not home.exists(), "the folder to go", 20)
        assert not is_running(child)
        assert bystander.poll() is None
