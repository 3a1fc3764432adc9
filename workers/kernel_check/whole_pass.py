"""The check of whole steps on a miniature of the model: the CPU's recorded program, or a GPU's launches and graphs."""

import pkgutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from lockstep.workers.backends import BACKENDS
from lockstep.workers.backends.interface import Backend, RankContext
from lockstep.workers.batch import LOGIT_ROW, Batch
from lockstep.workers.kernel_check.attention import with_each_kind_of_layer
from lockstep.workers.kernel_check.comparison import Check, compare, reference_context, tolerance
from lockstep.workers.kernel_check.random_weights import RandomWeights
from lockstep.workers.loading.tensors import Array
from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.specs.model import Mixture
from lockstep.workers.specs.sharding import Shard

_WIDTH = 64
_LENGTH = 16
_STEPS = ({0: 11, 1: 2, 2: 1}, {2: 1, 0: 1, 1: 1}, {1: 1, 2: 1, 0: 1}, {0: 1}, {1: 4, 2: 1})
"""Each slot's rows. After the prefill, one graph is replayed twice, with padding, and then two others are."""
_ROUNDINGS = 3
"""A whole model's error, in those of one operation."""


class _LoneRank(RankContext):
    """Has the rank's own heads, and the whole vocabulary, so that it needs no peers."""

    @property
    def shard(self) -> Shard:
        return replace(super().shard, vocab=range(self.spec.vocab_size), positions=range(self.spec.max_positions))


def checks(context: RankContext) -> Iterator[Check]:
    config = context.config
    yield Check("forward pass", partial(_check, replace(context, config=replace(config, enforce_eager=True))))
    if config.backend == "cuda" and not config.enforce_eager:
        yield Check("graph replay", partial(_check, context))


def _check(context: RankContext) -> float:
    spec, inner = with_each_kind_of_layer(context).spec, _WIDTH * context.placement.world_size
    # Every expert is chosen: at a near tie between two, rounding alone would change the result.
    mixture = context.spec.mixture and Mixture(2, 2, inner, context.spec.mixture.renormalized, (0,))
    spec = replace(spec, hidden_size=_WIDTH, mlp_size=inner, vocab_size=inner, mixture=mixture, embedding_scale=8.0)
    miniature = _LoneRank(context.config, context.placement, spec, context.watch)
    allowed = _ROUNDINGS * tolerance(context, reads_cache=True)
    return compare(_score(miniature), _score(reference_context(miniature)), allowed)


def _score(context: RankContext) -> list[Array]:
    """Return each step's digest, and the logprobs of known tokens, less those of a uniform choice."""
    spec, random = context.spec, np.random.default_rng(0)
    shape = (len(spec.cache.windows), len(_STEPS[0]), blocks_for(_LENGTH, context.config.block_size))
    places = np.indices(shape).reshape(3, -1)
    backend: Backend = pkgutil.resolve_name(BACKENDS[context.config.backend])(context, RandomWeights(context))
    with closing(backend):
        backend.join(None, 1 + places.shape[1])
        for slot in _STEPS[0]:
            tokens = random.integers(spec.vocab_size, size=_LENGTH, dtype=np.int32)
            backend.admit(Admission(slot, tokens, _LENGTH, SamplingParams(logprobs=0), 1))
        backend.edit_tables(np.stack([*places, 1 + random.permutation(places.shape[1])], 1).astype(np.int32))
        computed, digests, logprobs = np.zeros(shape[1], np.int32), [], []
        for step in _STEPS:
            slots, counts = np.array(list(step.items()), np.int32).T.copy()
            batch = Batch(slots, computed[slots], counts)
            computed[slots] += counts
            rows = np.zeros(len(batch.positions), LOGIT_ROW)
            rows["row"], rows["slot"], rows["position"] = np.arange(len(rows)), batch.token_slots, batch.positions + 1
            rows["scored"] = True
            digests.append(backend.digest_tables(slots, shape[2]))
            backend.forward(batch)
            logprobs.append(backend.sample(rows).wait()["logprob"])
    return [np.array(digests, np.uint64), np.concatenate(logprobs) + np.log(spec.vocab_size)]
