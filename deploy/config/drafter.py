"""The draft model or the MTP head that `--speculative-config` names, and whether it suits the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lockstep.deploy.config.settings import Settings
from lockstep.deploy.config.speculation import SpeculativeConfig
from lockstep.workers.errors import ModelError
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.description import fetch_spec
from lockstep.workers.loading.description_files import TOKENIZER_FILES
from lockstep.workers.loading.hub import fetch_description, fetch_weights, identify_weights, pin
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.loading.shard_reader import ShardReader
from lockstep.workers.planning.drafter import followed_table
from lockstep.workers.planning.precision import check_cache_dtype
from lockstep.workers.protocol.config import Drafter, ModelSource
from lockstep.workers.specs.config import Config, read_json
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.mtp import MTP_SOURCES, head_alone, with_head
from lockstep.workers.specs.sharding import most_ranks

_CHECKING_COST = 0.05
"""What one more row adds to a step of the model's own, as a share of it."""


def find_drafter(settings: Settings, source: ModelSource, spec: ModelSpec) -> Drafter | None:
    """Fetch and check all but the weights. `source` and `spec` are the model's."""
    asked = settings.speculative_config
    if asked is not None and source.pooling is not None:
        raise ModelError("--speculative-config needs a model that generates, and this one pools: drop the flag")
    if asked is None or asked.method == "ngram":
        return None
    if followed_table(spec) is None:
        raise ModelError(
            f'--speculative-config: the method "{asked.method}" needs a model with a layer of full attention, and all '
            'of this one\'s have windows: use the method "ngram"'
        )
    if asked.method == "mtp":
        _require_head(fetch_description(source), spec)
        return Drafter("mtp", cost=_cost(head_alone(spec), spec))
    with _about(asked):
        return _find_draft_model(settings, asked, source, spec)


def check_drafter_weights(
    settings: Settings, source: ModelSource, spec: ModelSpec, drafter: Drafter | None, *, download: bool
) -> None:
    """Check those that are in a folder, and if asked to `download`, those on the hub."""
    if drafter is None or settings.speculative_config is None or settings.load_format == "dummy":
        return
    source, spec = (drafter.model, fetch_spec(drafter.model)) if drafter.model else (source, with_head(spec))
    if download or source.commit is None:
        with _about(settings.speculative_config):
            ShardReader(fetch_weights(source, settings.load_format), spec, Shard(), settings.load_format).check()


def check_drafter_ranks(drafter: Drafter | None, size: int) -> None:
    if drafter and drafter.model and size > (most := most_ranks(fetch_spec(drafter.model))):
        raise ModelError(
            f"--speculative-config: the draft model is sharded as the model is, over {size} ranks, but it has only "
            f"{most} query heads to share out: lower --tensor-parallel-size, or use a larger draft model"
        )


@contextmanager
def _about(asked: SpeculativeConfig) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        name = f"the draft model {asked.model}" if asked.model else "the MTP head"
        raise ModelError(f"--speculative-config cannot use {name}: {error}") from error


def _require_head(folder: Path, spec: ModelSpec) -> None:
    config = Config(read_json(folder / "config.json"))
    config = config.section("text_config") if "text_config" in config.values else config
    others = 'use the method "draft_model" or "ngram"'
    if not MTP_SOURCES.keys() <= FAMILIES[spec.family].sources.keys():
        raise ModelError(
            f'--speculative-config: the method "mtp" is for Qwen3.5, DeepSeek and GLM, not {spec.family}: {others}'
        )
    for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"):
        if config.count(key, 1) == 0:
            raise ModelError(f"--speculative-config: this model has no MTP head, as its {key} is 0: {others}")


def _find_draft_model(settings: Settings, asked: SpeculativeConfig, model: ModelSource, spec: ModelSpec) -> Drafter:
    source = pin(str(asked.model), asked.revision, settings.download_dir, unused=TOKENIZER_FILES)
    source = replace(source, expert_parallel=model.expert_parallel)
    own = fetch_spec(source)
    if own.is_encoder:
        raise ModelError("it is an encoder, which does not generate: use a smaller model of the model's family")
    if own.cache.states is not None:
        raise ModelError('it has recurrent layers, which cannot take a rejected token back: use the method "mtp"')
    for name, found, most in (
        ("vocabulary", own.vocab_size, spec.vocab_size),
        ("hidden size", own.hidden_size, spec.hidden_size),
    ):
        if found > most:
            raise ModelError(f"its {name} is {found}, and the model's only {most}: use a smaller model of its family")
    _compare_vocabularies(fetch_description(source), fetch_description(model))
    check_cache_dtype(own, settings.kv_cache_dtype)
    weights = "dummy" if settings.load_format == "dummy" else identify_weights(source, settings.load_format)
    return Drafter("draft_model", source, weights, own_mode(own, asked.quantization), _cost(own, spec))


def _compare_vocabularies(*folders: Path) -> None:
    """Two sizes of one family may differ in a few special tokens, which does no harm."""
    paths = [folder / "tokenizer.json" for folder in folders]
    if not all(path.is_file() for path in paths):
        return
    own, models = (Config(read_json(path)).section("model").values.get("vocab") for path in paths)
    if isinstance(own, dict) and isinstance(models, dict):
        differing = sum(models.get(token) != number for token, number in own.items())
        if differing > len(own) // 10:
            raise ModelError(
                f"{differing:,} of its {len(own):,} tokens have other ids in the model's tokenizer.json: "
                "use a draft model with the same tokenizer"
            )


def _cost(drafter: ModelSpec, model: ModelSpec) -> float:
    """A step of a few rows takes about as long as reading its weights."""
    return _count_weights_read(drafter) / _count_weights_read(model) + _CHECKING_COST


def _count_weights_read(spec: ModelSpec) -> int:
    total = spec.vocab_size * spec.hidden_size
    for layer in spec.layers:
        chosen = layer.feed_forward.routing.experts_per_token if isinstance(layer.feed_forward, Experts) else 1
        total += sum(part.size * min(part.experts, chosen) for part in layer.slices(spec.hidden_size, Shard()).values())
    return total
