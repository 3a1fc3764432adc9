"""A rank's part in requests that pool: the tokens' types on the way in, and the small layers on the way out."""

import numpy as np

from lockstep.workers.decoder.encoder import TOKEN_TYPES
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import index_file
from lockstep.workers.loading.hub import fetch_one_of
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.pooling import DenseModule
from lockstep.workers.protocol.steps import Admission, StepPlan, StepResult
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.weights import DTYPES, Array, Weight, convert, stack


class PoolingSteps:
    def __init__(self, config: WorkerConfig, spec: ModelSpec, classifier: list[Weight]) -> None:
        pooling = config.model.pooling
        assert pooling is not None and spec.pooling is not None
        self._spec, self._size = spec, pooling.size
        self._second_text_from = np.zeros(config.max_num_seqs, np.int32)
        if not spec.is_last_stage:
            return
        if pooling.label_tokens:
            layers = [(stack(*classifier), False)]
        else:
            layers = [(weight, each.tanh) for weight, each in zip(classifier, spec.pooling.classifier, strict=True)]
        layers += [(_read_dense(config.model, each, config.load_format), each.tanh) for each in pooling.dense or ()]
        self._layers = [(_in_float32(weight), tanh) for weight, tanh in layers]

    def admit(self, admission: Admission) -> None:
        second = admission.second_text_from
        self._second_text_from[admission.slot] = len(admission.tokens) if second is None else second

    def inputs(self, token_slots: Array, positions: Array) -> dict[str, Array]:
        if not (count := self._spec.token_types):
            return {}
        types = (positions >= self._second_text_from[token_slots]) & (count > 1)
        return {TOKEN_TYPES: (types[:, None] == np.arange(count)).astype(np.float32)}

    def complete(self, result: StepResult, plan: StepPlan, pooled: Array) -> dict[int, Array]:
        """Return the results of the sequences that have reached their end, but note those that are not finite."""
        ended = np.flatnonzero(plan.samples)
        with np.errstate(all="ignore"):
            results = dict(zip(ended.tolist(), self._apply_layers(pooled[ended]), strict=True))
        result.non_finite.extend(index for index, vector in results.items() if not np.isfinite(vector).all())
        return results

    def _apply_layers(self, x: Array) -> Array:
        for (values, bias, _), tanh in self._layers:
            x = np.einsum("si,oi->so", x, values)  # BLAS would start threads, which compete with the kernels'.
            x = x if bias is None else x + bias
            x = np.tanh(x) if tanh else x
        if self._spec.pooling and self._spec.pooling.label_tokens:
            x, cap = x * self._spec.logit_scale, self._spec.logit_cap
            x = x if cap is None else cap * np.tanh(x / cap)
            x = x if x.shape[1] == self._size else np.diff(x)
        return x


def _in_float32(weight: Weight) -> Weight:
    bias = None if weight.bias is None else convert(weight.bias, DTYPES["float32"]).copy()
    return Weight(convert(weight.values, DTYPES["float32"]).copy(), bias)


def _read_dense(source: ModelSource, module: DenseModule, load_format: str) -> Weight:
    shapes = {"linear.weight": (module.outputs, module.inputs), "linear.bias": (module.outputs,)}
    if load_format == "dummy":
        return Weight(np.full(shapes["linear.weight"], 1 / module.inputs), None)
    path = fetch_one_of(source, [f"{module.folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")])
    tensors, names = {tensor.name: tensor for tensor in index_file(path)}, list(shapes)[: 1 + module.has_bias]
    for name in names:
        if name not in tensors or tensors[name].shape != shapes[name]:
            raise ModelError(f"{path} has no tensor {name} of the shape {shapes[name]}, which its config.json gives")
    return Weight(tensors["linear.weight"].map(), tensors["linear.bias"].map() if module.has_bias else None)
