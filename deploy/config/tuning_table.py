"""The file in which `lockstep tune` keeps its choices, by card and by the shape of the model."""

import json
import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from lockstep.deploy.errors import SettingsError
from lockstep.workers.cache_home import cache_home
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.slices import Shard
from lockstep.workers.planning.precision import compute_dtype_name
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.tuning import ANY, Choices, Tuning
from lockstep.workers.specs.model import ModelSpec

logger = logging.getLogger("lockstep")


class TuningTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    cards: dict[str, dict[str, dict[str, Any]]] = {}

    def for_shape(self, shape: str) -> Tuning | None:
        """An entry for any shape has the last word."""
        cards = {card: shapes for card, shapes in self.cards.items() if shapes.keys() & {shape, ANY}}
        return {card: shapes.get(shape, {}) | shapes.get(ANY, {}) for card, shapes in cards.items()} or None


def table_path(flag: str | None) -> Path:
    return cache_home() / "tuning.json" if flag is None else Path(flag).expanduser()


def table_to_serve_with(flag: str | None) -> TuningTable:
    """A table that was asked for must be good. The one in the cache only saves time, so it never stops a start."""
    try:
        return read_table(table_path(flag), required=flag is not None)
    except SettingsError as error:
        if flag is not None:
            raise
        logger.warning("%s. Serving without it: delete it, and run `lockstep tune` again", error)
        return TuningTable()


def read_table(path: Path, *, required: bool) -> TuningTable:
    try:
        table = TuningTable.model_validate(json.loads(path.read_bytes()))
        for shapes in table.cards.values():
            for shape, choices in shapes.items():
                shapes[shape] = _checked(choices)
    except OSError as error:
        if not required and not os.access(path, os.F_OK):  # It is missing, or its folder may not be entered.
            return TuningTable()
        raise SettingsError(f"the tuning table {path} cannot be read: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise SettingsError(f"the tuning table {path} is not valid: {where}{first['msg']}") from error
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"the tuning table {path} is not valid: {error}") from error
    return table


def write_table(path: Path, table: TuningTable) -> None:
    """A server that starts meanwhile reads the old table or the new."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(table.model_dump_json(indent=2) + "\n", "utf-8")
        draft.replace(path)
    except OSError as error:
        raise SettingsError(f"the tuning table {path} cannot be written: {error.strerror}") from error


def shape_name(spec: ModelSpec, config: WorkerConfig, ranks: int) -> str:
    """Models of one name run the same kernels at the same sizes."""
    heads, stored = spec.main_attention, spec.quantization
    kv_heads = len(heads.head_ranges(Shard())[1])
    schemes = [rule.scheme for rule in stored.rules] if stored else []
    weights = "+".join(dict.fromkeys(f"{each.kind}/{each.group_size or 'row'}" for each in schemes))
    blocks = dict.fromkeys(layer.feed_forward for layer in spec.layers)
    widths = "+".join(
        f"{each.routing.num_experts}x{each.inner_size}" if isinstance(each, Experts) else str(each.inner_size)
        for each in blocks
        if isinstance(each, Mlp | Experts)
    )
    return (
        f"{spec.family}, hidden {spec.hidden_size}, heads {heads.num_heads}/{kv_heads}x{heads.head_size}, "
        f"MLP {widths}, {compute_dtype_name(spec, config)}, weights {weights or config.quantization or 'plain'}, "
        f"cache {config.kv_cache_dtype}, tp {ranks}{', whole experts' * config.model.expert_parallel}"
    )


def _checked(choices: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields(Choices)]
    if unknown := [name for name in choices if name not in names]:
        raise ValueError(f"there is no choice {unknown[0]!r}; these are: {', '.join(names)}")
    typed = TypeAdapter(Choices).validate_json(json.dumps(choices), strict=True)
    return {name: getattr(typed, name) for name in choices}
