"""Lockstep's own log lines, on standard error, where Ray collects them for the driver."""

import logging
import sys


def configure_logging() -> None:
    logger = logging.getLogger("lockstep")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)  # Serve may have pointed `sys.stderr` at a file of its own.
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
