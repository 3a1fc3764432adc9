"""Keeps an ingress without a key from replacing one with a key, even where the builder could not see the cluster."""

import ray
from ray.experimental import internal_kv
from ray.serve._private.constants import SERVE_NAMESPACE

from lockstep.cluster.ingress.config import LOST_KEY, IngressConfig

_NAMESPACE = b"lockstep-keyed-ingresses"


def check_succession(config: IngressConfig, application: str) -> None:
    """Call this in a starting ingress. One with a key leaves its actor's name, and one without looks for such names."""
    context, prefix = ray.get_runtime_context(), f"{application}/".encode()
    keyed = False
    for entry in internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE):
        try:
            ray.get_actor(entry.removeprefix(prefix).decode(), SERVE_NAMESPACE)
            keyed = True
        except ValueError:  # It has stopped.
            internal_kv._internal_kv_del(entry, namespace=_NAMESPACE)
    if config.api_keys:
        internal_kv._internal_kv_put(prefix + str(context.get_actor_name()).encode(), b"", namespace=_NAMESPACE)
    elif keyed and not config.allow_keyless:
        raise ValueError(LOST_KEY)
