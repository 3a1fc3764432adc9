"""Which of a checkpoint's tensors a rank may read, told by their names, so that it need not have the others' files."""

import re

from lockstep.workers.layers.experts import EXPERT_ROLES
from lockstep.workers.layers.slices import Shard
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices

_LAYER, _NUMBER = re.escape("{layer}"), "([0-9]+)"


class WantedTensors:
    """All but those of a layer or an expert that the rank does not hold. A name that is not understood is wanted."""

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        family, slices = FAMILIES[spec.family], ModelSlices(spec, shard)
        prefixes = "|".join(map(re.escape, (family.prefix, *family.other_prefixes, "")))

        def starts_up_to(number: str, roles: set[str]) -> list[re.Pattern[str]]:
            names = (name for role in roles for name in (family.sources[role].module, *family.sources[role].aliases))
            starts = {re.escape(name.partition(number)[0]) for name in names if number in name}
            return [re.compile(rf"(?:{prefixes}){start.replace(_LAYER, _NUMBER)}{_NUMBER}\.") for start in starts]

        self._of_layers = starts_up_to("{layer}", set(family.sources))
        self._of_experts = starts_up_to("{expert}", set(family.sources).intersection(EXPERT_ROLES))
        self._experts = {
            layer: part.held_experts if (part := slices[layer].get("expert_down")) else range(0)
            for layer in spec.held_layers
        }
        """For each layer that the rank holds."""

    def __call__(self, name: str) -> bool:
        for pattern in self._of_experts:
            if found := pattern.match(name):
                return int(found[2]) in self._experts.get(int(found[1]), ())
        return all(int(found[1]) in self._experts for pattern in self._of_layers if (found := pattern.match(name)))
