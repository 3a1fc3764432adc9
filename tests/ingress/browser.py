"""Chromium, able to reach nothing but loopback, where every name under .test leads."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.programs import require

FLAGS = [
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--disable-gpu",
]


@contextlib.contextmanager
def chromium():
    path = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser
