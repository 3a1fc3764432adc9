"""Programs that some tests need and `make test` does not install."""

import os
import shutil

import pytest


def require(name):
    """Return the program's path. Without it a test is skipped, except in CI, where it fails."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    return path or unavailable(f"{name} is not installed")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
