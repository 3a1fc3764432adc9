"""Lockstep as users get it, and a folder of their own to run it from."""

import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
FOLDERS = ("cluster", "deploy", "lockstep", "workers")


def clone(target):
    """Make a repository of the working tree, so that changes that are not committed are tested too."""
    for name in FOLDERS:
        shutil.copytree(CHECKOUT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, target)
    for command in ("init --quiet", "add .", "-c user.name=test -c user.email=test@localhost commit --quiet -m Test"):
        subprocess.run(["git", *command.split()], cwd=target, check=True)
    return target


def install(source, target):
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", target, source], check=True)
    return target


def write_users_modules(folder):
    """Give `folder` modules that are named as Lockstep's top folders are. Importing one ends the process."""
    (folder / "deploy").mkdir()
    for name in ("cluster.py", "workers.py", "deploy/__init__.py"):
        (folder / name).write_text(f"raise SystemExit('the {name} of the user was imported')\n")
    return folder
