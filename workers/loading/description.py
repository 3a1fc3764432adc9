"""From a model's source to its spec."""

import json

from lockstep.workers.loading.hub import fetch_description
from lockstep.workers.protocol.config import ModelSource
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.towers import with_tower


def fetch_spec(source: ModelSource) -> ModelSpec:
    """Describe the model as `--hf-overrides` leaves it, with the head that it pools by, if any."""
    folder, overrides = fetch_description(source), json.loads(source.overrides or "{}")
    spec = read_spec(folder, overrides)
    spec = spec.with_pooling(source.pooling) if source.pooling else spec
    spec = spec.with_expert_parallel() if source.expert_parallel else spec
    return with_tower(spec, folder, overrides, source.image_tokens) if source.vision else spec
