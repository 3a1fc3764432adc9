"""vLLM's common flags that Lockstep has no setting for. One that bears on security or output is never ignored."""

import logging
import re
from typing import Any

from lockstep.deploy.config.settings import ENV_PREFIX, Settings, flag_of, read_environment
from lockstep.deploy.errors import SettingsError

logger = logging.getLogger("lockstep")

HARMLESS = {
    "swap_space": "a preempted sequence is computed again, not swapped",
    "uvicorn_log_level": "Ray Serve runs the HTTP server",
    "disable_uvicorn_access_log": "there is no access log",
    "disable_log_stats": "statistics are not logged",
    "disable_custom_all_reduce": "GPUs always use NCCL",
    "distributed_executor_backend": "ranks are always Ray actors",
    "enable_chunked_prefill": "prefill is always chunked",
    "async_scheduling": "planning is always one step ahead",
}

UNSUPPORTED = {
    "trust_remote_code": "a checkpoint's own code is never run",
    "pipeline_parallel_size": "only tensor and data parallelism are supported",
    "enable_lora": "LoRA adapters are not supported",
}

_OFF = {"false", "no", "off", "0", "none"}
_SERVICE_LINK = re.compile(r"(.+_)?(service_host|service_port(_.+)?|port_\d+_.+)|.+_port")
"""What Kubernetes adds to a pod's variables for each Service whose name starts with lockstep."""


def without_vllm_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the harmless ones with one warning, and raise `SettingsError` for the rest, in the environment too."""
    variables = {name: value for name, value in read_environment().items() if value}
    ignored = []
    for name, value in (variables | values).items():
        spelling = flag_of(name) if name in values else ENV_PREFIX + name.upper()
        if name in UNSUPPORTED:
            if str(value).lower() not in _OFF:
                raise SettingsError(f"{spelling} cannot be used: {UNSUPPORTED[name]}")
        elif name in HARMLESS:
            ignored.append(f"{spelling} ({HARMLESS[name]})")
        elif name not in values and name not in Settings.model_fields and not _SERVICE_LINK.fullmatch(name):
            if re.match(r"api_?key", name):
                raise SettingsError(f"{spelling} is not a setting, so it would guard nothing: use {ENV_PREFIX}API_KEY")
            ignored.append(f"{spelling} (there is no such setting)")
    if ignored:
        logger.warning("ignoring %s", ", ".join(ignored))
    return {name: value for name, value in values.items() if name not in HARMLESS and name not in UNSUPPORTED}
