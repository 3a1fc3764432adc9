"""What a checkpoint's `quantization_config` says. Whatever the loader could not reproduce is refused here."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep.workers.errors import ModelError
from lockstep.workers.quantization.params import Kind
from lockstep.workers.quantization.scheme import Declared, Rule, Scheme
from lockstep.workers.specs.config import Config, read_json

SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_ANY, _HEAD = "", r"(lm_head|embed_out)$"
_INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


def read_declared(config: Config, folder: Path | None = None) -> Declared | None:
    """Return how a model's matrices are stored; None if as plain floats."""
    if values := config.values.get("quantization_config") or config.values.get("compression_config"):
        return _read_section(_section(values, "quantization_config"))
    return _read_beside(folder) if folder else None


def _read_section(section: Config) -> Declared | None:
    if (declared := section.choice("quant_method", _READERS)(section)) is None:
        return None
    for pattern in (*declared.ignored, *(rule.pattern for rule in declared.rules)):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ModelError(f"config.json: quantization_config has a bad pattern {pattern!r}: {error}") from None
    return declared


def _read_beside(folder: Path) -> Declared | None:
    """Read the file in which AutoGPTQ and AutoAWQ kept their settings before `config.json` had a place for them."""
    for name, method in SETTINGS_FILES.items():
        if (folder / name).is_file():
            values = {_OLD_KEYS.get(key, key): value for key, value in read_json(folder / name).items()}
            if "bits" in values:  # Other tools use these file names too.
                try:
                    return _read_section(Config({"quant_method": method} | values))
                except ModelError as error:
                    raise ModelError(f"{name}: {str(error).removeprefix('config.json: ')}") from None
    return None


def _read_awq(config: Config) -> Declared:
    """The zero points are stored even where `zero_point` is false."""
    _one_of(config, "bits", (4,))
    _one_of(config, "version", ("gemm",), "gemm")
    _one_of(config, "format", ("gemm",), "gemm")
    ignored = [f".*{re.escape(name)}" for name in _names(config, "modules_to_not_convert")]
    return Declared("awq", (Rule(_ANY, Scheme("int4", _group_size(config), zero_points=True)),), (*ignored, _HEAD))


def _read_gptq(config: Config) -> Declared:
    config.require("is_marlin_format", False)
    config.require("rotation", None)
    _one_of(config, "pack_dtype", ("int32",), "int32")
    key = "checkpoint_format" if "checkpoint_format" in config.values else "format"
    first_format = _one_of(config, key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    rules, ignored = [], [] if config.flag("lm_head", False) else [_HEAD]
    for pattern, changes in _section(config.values.get("dynamic", {}), "dynamic").values.items():
        if pattern.startswith("-:"):
            ignored.append(pattern.removeprefix("-:"))
        else:
            changed = Config(config.values | _section(changes, pattern).values)
            rules.append(Rule(pattern.removeprefix("+:"), _gptq_scheme(changed)))
    return Declared("gptq", (*rules, Rule(_ANY, _gptq_scheme(config))), tuple(ignored), first_format)


def _gptq_scheme(config: Config) -> Scheme:
    kind, size = _INTEGERS[_one_of(config, "bits", tuple(_INTEGERS))], _group_size(config)
    scattered = config.flag("desc_act", False) and not config.flag("static_groups", False)
    return Scheme(kind, size, zero_points=not config.flag("sym", True), scattered=scattered)


def _read_fp8(config: Config) -> Declared:
    _one_of(config, "fmt", ("e4m3",), "e4m3")
    scheme = _in_blocks(config, "weight_block_size", "fp8") if "weight_block_size" in config.values else Scheme("fp8")
    names = _names(config, "modules_to_not_convert") + _names(config, "ignored_layers")
    ignored = [rf"(.*\.)?{re.escape(name)}(\.|$)" for name in names]
    return Declared("fp8", (Rule(_ANY, scheme),), (*ignored, _HEAD))


def _read_compressed_tensors(config: Config) -> Declared | None:
    if config.values.get("transform_config"):
        raise ModelError("config.json: transform_config is not supported: it rotates the activations")
    sparsity = _section(config.values.get("sparsity_config", {}), "sparsity_config").values.get("format", "dense")
    if sparsity != "dense":
        raise ModelError(f"config.json: sparsity_config's format {sparsity!r} is not supported; 'dense' is")
    targets: dict[str, Scheme] = {}
    for name, values in _section(config.values.get("config_groups", {}), "config_groups").values.items():
        group = _section(values, name)
        if "weights" in group.values:
            _one_of(group, "format", _COMPRESSED_FORMATS, _one_of(config, "format", _COMPRESSED_FORMATS))
            scheme = _compressed_scheme(_section(group.values["weights"], "weights"))
            targets |= dict.fromkeys(_names(group, "targets"), scheme)
    if not targets:  # It has scales for activations or the KV cache alone.
        return None
    # A module's own name goes before a pattern, and a pattern before its class.
    in_order = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    rules = tuple(Rule(_target_pattern(target), targets[target]) for target in in_order)
    return Declared("compressed-tensors", rules, tuple(map(_target_pattern, _names(config, "ignore"))))


def _compressed_scheme(weights: Config) -> Scheme:
    is_float = _one_of(weights, "type", ("int", "float"), "int") == "float"
    bits = _one_of(weights, "num_bits", (8,) if is_float else tuple(_INTEGERS), 8)
    kind: Kind = "fp8" if is_float else _INTEGERS[bits]
    if is_float:
        weights.require("symmetric", True)
    zero_points, size = not weights.flag("symmetric", True), _group_size(weights, -1)
    strategy = _one_of(weights, "strategy", ("tensor", "channel", "group", "block"), "group" if size else "channel")
    if strategy == "block":
        return _in_blocks(weights, "block_structure", kind, zero_points)
    scattered = weights.values.get("actorder") in (True, "group", "dynamic")
    return Scheme(kind, size if strategy == "group" else None, zero_points, scattered)


def _target_pattern(target: str) -> str:
    if target == "Linear":
        return _ANY
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


_READERS: dict[str, Callable[[Config], Declared | None]] = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
}


def _section(values: object, name: str) -> Config:
    if not isinstance(values, dict):
        raise ModelError(f"config.json: {name} must be an object, not {values!r}")
    return Config(values)


def _one_of(config: Config, key: str, options: tuple[Any, ...], default: object = None) -> Any:
    value = config.values.get(key, default)
    if (found := value.lower() if isinstance(value, str) else value) not in options:
        supported = ", ".join(map(str, options))
        raise ModelError(f"config.json: quantization_config's {key} {value!r} is not supported; these are: {supported}")
    return found


def _names(config: Config, key: str) -> list[str]:
    names = config.values.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ModelError(f"config.json: {key} must be a list of names, not {names!r}")
    return names


def _group_size(config: Config, default: int = 128) -> int | None:
    return None if config.values.get("group_size", default) == -1 else config.size("group_size", default)


def _in_blocks(config: Config, key: str, kind: Kind, zero_points: bool = False) -> Scheme:
    match config.values.get(key):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Scheme(kind, columns, zero_points, block_rows=rows)
        case other:
            raise ModelError(f"config.json: {key} must be two positive integers, not {other!r}")
