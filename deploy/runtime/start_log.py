"""What a server says as it starts. This does not import Ray."""

import json
import logging
import platform
import re
import shlex
from collections.abc import Mapping
from importlib.metadata import version

from lockstep.cluster.version import installed_version
from lockstep.deploy.config.server import ServerConfig
from lockstep.deploy.config.settings import Settings, flag_of

logger = logging.getLogger("lockstep")

_LONGEST_VALUE = 200
"""A whole chat template may be a value."""
_SECRETS_OF_A_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)\S+")


def log_settings(settings: Settings) -> None:
    versions = {"version": installed_version(), "python": platform.python_version()}
    versions |= {name: version(name) for name in ("ray", "torch")}
    text = "Lockstep %(version)s, on Python %(python)s, Ray %(ray)s and PyTorch %(torch)s"
    logger.info(text, versions, extra={"fields": versions})
    shown = {name: _shown(name, value) for name, value in settings.model_dump(mode="json").items()}
    changed = {name for name, value in settings if value != Settings.model_fields[name].default}
    _log_flags(logging.INFO, "settings", {name: value for name, value in shown.items() if name in changed})
    _log_flags(
        logging.DEBUG, "at their defaults", {name: value for name, value in shown.items() if name not in changed}
    )


def log_resolved(config: ServerConfig) -> None:
    """Log what the model and the cluster have decided."""
    worker = config.group.worker
    resolved = {
        "revision": worker.model.commit,
        "device": worker.device,
        "backend": worker.backend,
        "tensor_parallel_size": config.group.size // worker.stages,
        "max_model_len": worker.max_model_len,
        "max_num_batched_tokens": worker.max_num_batched_tokens,
    }
    _log_flags(logging.INFO, "resolved", resolved)
    if layers := worker.stage_layers:
        text = "the %d pipeline stages have %s layers"
        logger.info(text, len(layers), " + ".join(map(str, layers)), extra={"fields": {"stage_layers": layers}})


def _shown(name: str, value: object) -> object:
    """A setting that is a secret is declared with `repr=False`."""
    if value and not Settings.model_fields[name].repr:
        return "***"
    if not isinstance(value, str):
        return value
    text = _SECRETS_OF_A_URL.sub("***", value) if "://" in value else value
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _log_flags(level: int, title: str, values: Mapping[str, object]) -> None:
    flags = " ".join(_as_flag(name, value) for name, value in values.items() if value not in (None, [], {}))
    logger.log(level, "%s: %s", title, flags, extra={"fields": {"settings": values}})


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return " ".join([flag_of(name), *map(_as_word, value if isinstance(value, list) else [value])])


def _as_word(value: object) -> str:
    """No value breaks the line."""
    return shlex.quote(value if isinstance(value, str) and value.isprintable() else json.dumps(value))
