"""A rank as a Ray actor. Ray places and starts it; from then on it talks to its controller directly."""

import os
import traceback

import ray

from lockstep.workers.protocol.messages import Invitation
from lockstep.workers.rank.process import run_rank


class Worker:
    def run(self, invitation: Invitation) -> None:
        context = ray.get_runtime_context()
        try:
            run_rank(invitation, context.get_node_id(), ray.util.get_node_ip_address(), _own_gpu())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)


def _own_gpu() -> int | None:
    """Return the CUDA index of the GPU that Ray assigned. All stay visible, as NCCL needs to see its peers'."""
    assigned = ray.get_runtime_context().get_accelerator_ids().get("GPU")
    if not assigned:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible.index(assigned[0]) if assigned[0] in visible else int(assigned[0])
