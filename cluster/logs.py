"""Lockstep's own log lines, on standard error, where Ray collects them for the driver."""

import logging


def configure_logging() -> None:
    logger = logging.getLogger("lockstep")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
