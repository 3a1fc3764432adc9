"""A model's shape and maths, free of any checkpoint's names: a list of layers between an embedding and a head."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.latent_attention import LatentAttention
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.layers.recurrent import Recurrent
from lockstep.workers.layers.rope import Rope
from lockstep.workers.layers.slices import Shard
from lockstep.workers.layers.sublayer import MINIATURE_SIZE, Mixer
from lockstep.workers.ops.cache import CacheFormat
from lockstep.workers.protocol.cache_layout import CacheLayout, lay_out_cache, lay_out_stage
from lockstep.workers.protocol.pooling import Pooling
from lockstep.workers.quantization.scheme import Declared
from lockstep.workers.specs.pooling import HeadLayer, PoolingSpec
from lockstep.workers.specs.vision import VisionSpec


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...] = field(repr=False)
    final_norm: NormSpec
    """An encoder's layers end in norms of their own, and this one follows its embedding instead."""
    tied_embeddings: bool = False
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dtype: str = "float32"
    """What `config.json` says that the weights are stored as."""
    overflows_float16: bool = False
    """Whether activations are known to pass float16's largest value."""
    needs_float32: bool = False
    """Whether queries and keys are known to be so large that 16 bits change the model's answers."""
    quantization: Declared | None = field(default=None, repr=False)
    """How the checkpoint's matrices are stored, if not as floats."""
    vision: VisionSpec | None = field(default=None, repr=False)
    token_types: int = 0
    """How many an encoder's embedding tells apart."""
    pooling: PoolingSpec | None = None
    stage: range | None = None
    """The layers that a pipeline stage holds. Only `held_layers` and what follows from it depend on this."""
    has_mtp_head: bool = False
    """Whether the last stage drafts with an MTP head, which reads the embedding."""

    @property
    def held_layers(self) -> range:
        return self.stage or range(len(self.layers))

    @property
    def is_first_stage(self) -> bool:
        return self.held_layers.start == 0

    @property
    def is_last_stage(self) -> bool:
        return self.held_layers.stop == len(self.layers)

    @property
    def holds_embedding(self) -> bool:
        return self.is_first_stage or (self.is_last_stage and self.has_mtp_head)

    @property
    def image_depths(self) -> int:
        """Count the first layers, before each of which a tower's features enter the stream."""
        return 1 + len(self.vision.deepstack) if self.vision else 0

    @property
    def holds_tower(self) -> bool:
        return self.held_layers.start < self.image_depths

    @property
    def held_mixers(self) -> list[Mixer]:
        """One for each of the held layers that has one."""
        return [mixer for index in self.held_layers if (mixer := self.layers[index].mixer)]

    @property
    def is_encoder(self) -> bool:
        return not all(each.causal for each in self.attention)

    @property
    def pools_whole(self) -> bool:
        """Whether one step must compute all of a text that is pooled, with nothing from the prefix cache."""
        return self.is_encoder or (self.pooling is not None and self.pooling.method != "last")

    def with_pooling(self, pooling: Pooling) -> "ModelSpec":
        classifier: tuple[HeadLayer, ...] = ()
        if pooling.task == "classify" and not pooling.label_tokens:
            pooler = (HeadLayer("pooler", self.hidden_size, has_bias=True, tanh=True),) if self.is_encoder else ()
            classifier = (*pooler, HeadLayer("score", pooling.size, has_bias=self.is_encoder))
        dense = sum((each.inputs + each.has_bias) * each.outputs for each in pooling.dense or ())
        return replace(self, pooling=PoolingSpec(pooling.method, classifier, tuple(pooling.label_tokens or ()), dense))

    def with_expert_parallel(self) -> "ModelSpec":
        """Give each rank whole experts. A model that has none stays as it is."""
        layers = (
            replace(layer, feed_forward=replace(layer.feed_forward, expert_parallel=True))
            if isinstance(layer.feed_forward, Experts)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def with_layers(self, chosen: Callable[[int], bool] = lambda _: True, /, **changes: Any) -> "ModelSpec":
        layers = (replace(layer, **changes) if chosen(index) else layer for index, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def miniature(self, shard: Shard) -> "ModelSpec":
        """Return a small model, with one layer of each kind. See `Sublayer.miniature`."""
        layers = tuple(layer.miniature(shard) for layer in self.distinct_layers)
        pooling = self.pooling and PoolingSpec(self.pooling.method)
        sizes: dict[str, Any] = {"hidden_size": MINIATURE_SIZE, "vocab_size": MINIATURE_SIZE}
        return replace(self, layers=layers, **sizes, vision=None, pooling=pooling, stage=None)

    @cached_property
    def distinct_layers(self) -> dict[LayerSpec, int]:
        """Each kind of layer, with the index of the last one that is like it."""
        return {layer: index for index, layer in enumerate(self.layers)}

    @cached_property
    def cache(self) -> CacheLayout:
        mixers, one_token = [layer.mixer for layer in self.layers], CacheFormat(1, 1, "bfloat16")
        sizes = [(isinstance(each, Recurrent), each.pages(Shard()).page_bytes(one_token)) for each in mixers if each]
        state_bytes, token_bytes = (sum(size for kind, size in sizes if kind == wanted) for wanted in (True, False))
        kinds = tuple(each.cache_kind if each else None for each in mixers)
        whole = lay_out_cache(kinds, tokens_per_state=1 + state_bytes // token_bytes)
        return whole if self.stage is None else lay_out_stage(whole, kinds, self.stage)

    @cached_property
    def mixers(self) -> list[Mixer]:
        """Each kind once, as in the lists below."""
        return list(dict.fromkeys(layer.mixer for layer in self.distinct_layers if layer.mixer))

    @property
    def attention(self) -> list[Attention]:
        return [mixer for mixer in self.mixers if isinstance(mixer, Attention)]

    @property
    def latent(self) -> list[LatentAttention]:
        return [mixer for mixer in self.mixers if isinstance(mixer, LatentAttention)]

    @property
    def experts(self) -> list[Experts]:
        blocks = (layer.feed_forward for layer in self.distinct_layers)
        return list(dict.fromkeys(each for each in blocks if isinstance(each, Experts)))

    @property
    def main_attention(self) -> Attention | LatentAttention:
        """The one whose heads stand for the model's."""
        return self.attention[0] if self.attention else self.latent[0]

    @property
    def num_heads(self) -> int:
        return min(mixer.most_ranks for mixer in self.mixers)

    @property
    def windows(self) -> set[int]:
        return {each.window for each in self.attention if each.window}

    @property
    def top_k(self) -> int | None:
        """The most positions that an indexer lets a token attend to, if there is one."""
        return next((each.indexer.top_k for each in self.latent if each.indexer), None)

    @property
    def ropes(self) -> set[Rope]:
        return {each.rope for each in self.attention if each.rope} | {each.rope for each in self.latent}

    @property
    def has_key_bias(self) -> bool:
        return any(each.has_key_bias for each in self.attention)

    def rope_switch(self, max_model_len: int) -> int | None:
        """Return the longest sequence that takes longrope's short factors, if a longer one can be served."""
        switch = next((rope.long.short_context for rope in self.ropes if rope.long), max_model_len)
        return switch if switch < max_model_len else None
