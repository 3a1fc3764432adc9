import logging

import pytest


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """A test that runs the command in this process would otherwise redirect the logs of all that follow."""
    logger = logging.getLogger("lockstep")
    before = list(logger.handlers), logger.level, logger.propagate
    yield
    logger.handlers, level, logger.propagate = before
    logger.setLevel(level)
