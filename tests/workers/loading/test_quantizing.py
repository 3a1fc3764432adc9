"""`--quantization int8` and `int4`, and their cache on disk."""

import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from lockstep.workers.errors import ModelError
from lockstep.workers.loading import quantizing
from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.quantization import disk_cache
from lockstep.workers.quantization.rounding import quantize
from lockstep.workers.quantization.scheme import OWN_SCHEMES
from lockstep.workers.specs.families import FAMILIES
from lockstep.workers.weights import dequantize
from tests.workers.accuracy import FLOAT32_TOLERANCE, measure, random_prompts
from tests.workers.driving import worker_config
from tests.workers.loading.shards import read_shard, slices_of
from tests.workers.thread_ranks import ThreadRanks

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "cache_root", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def rounded(monkeypatch):
    """The shapes that have been quantized."""
    shapes = []
    monkeypatch.setattr(quantizing, "quantize", lambda *args: shapes.append(args[0].shape) or quantize(*args))
    return shapes


def floats(folder, *place, **options):
    return {key: dequantize(weight).values for key, weight in read_shard(folder, *place, **options).items()}


def round_trip(values, mode):
    qweight, quant = quantize(values, OWN_SCHEMES[mode])
    return quant.decode(qweight)


def test_int8_is_within_half_a_step():
    values = np.random.default_rng(0).standard_t(4, (50, 77)).astype(np.float32)
    steps = np.abs(values).max(axis=1, keepdims=True) / 127
    assert (np.abs(round_trip(values, "int8") - values) <= 0.5001 * steps).all()


def test_fp8_rounds_as_torch_does_and_uses_its_whole_range():
    values = np.random.default_rng(0).standard_normal((5, 300), np.float32) * np.float32([[1e-6], [1], [3], [1e6], [9]])
    qweight, quant = quantize(values, OWN_SCHEMES["fp8"])
    expected = torch.from_numpy(values / quant.scales).to(torch.float8_e4m3fn)
    assert np.array_equal(qweight, expected.view(torch.uint8)) and (expected.float().abs().amax(1) == 448).all()


def test_int4_errs_less_than_rounding_over_each_groups_range():
    values = np.random.default_rng(0).standard_t(4, (2000, 32)).astype(np.float32)
    low, steps = values.min(axis=1, keepdims=True), np.ptp(values, axis=1, keepdims=True) / 15
    zeros = np.rint(-low / steps)
    plain = ((np.rint(values / steps) + zeros).clip(0, 15) - zeros) * steps
    assert np.square(round_trip(values, "int4") - values).sum() < 0.95 * np.square(plain - values).sum()


@pytest.mark.parametrize("mode", OWN_SCHEMES)
def test_rows_that_are_zero_constant_or_of_one_sign_survive(mode):
    values = np.array([np.zeros(40), np.full(40, 3), np.full(40, -1e-3), np.linspace(1, 2, 40)], np.float32)
    np.testing.assert_allclose(round_trip(values, mode), values, rtol=0.08)


@pytest.mark.parametrize("mode", OWN_SCHEMES)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "granite", "mixtral", "olmo2"])
def test_neither_the_rank_count_nor_the_threads_change_a_weight(small_model, monkeypatch, family, mode):
    model = small_model(family)
    whole = floats(model, quantization=mode)
    monkeypatch.setattr(quantizing, "_VALUES_AT_ONCE", 1000)
    for rank in range(3):
        slices = slices_of(model, rank, 3)
        for key, values in floats(model, rank, 3, threads=2, quantization=mode).items():
            np.testing.assert_array_equal(values, whole[key][np.ix_(*slices[key[1]][key[0]].ranges)])


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_vocabulary_is_held_in_8_bits_and_a_router_in_floats(small_model, load_format):
    shard = read_shard(small_model("mixtral"), quantization="int4", load_format=load_format)
    kinds = {role: weight.quant and weight.quant.kind for (role, *_), weight in shard.items()}
    assert kinds["embedding"] == kinds["head"] == "int8"
    assert kinds["query"] == kinds["expert_down"] == "int4"
    assert kinds["router"] is kinds["mlp_norm"] is None


@pytest.mark.parametrize("mode", OWN_SCHEMES)
@pytest.mark.parametrize(("family", "size", "backend"), [("qwen2", 3, "cpu"), ("llama", 2, "reference")])
def test_a_model_matches_its_dequantized_weights_in_transformers(small_model, tmp_path, mode, family, size, backend):
    model = small_model(family)
    dequantized = shutil.copytree(model, tmp_path / "dequantized")
    tensors = load_file(model / SINGLE_FILE)
    for (role, layer, _), values in floats(model, quantization=mode).items():
        module = FAMILIES[family].sources[role].module.format(layer=layer)
        tensors[f"{module}.weight" if role == "head" else f"model.{module}.weight"] = values
    save_file(tensors, dequantized / SINGLE_FILE)
    with ThreadRanks(size, worker_config(model, quantization=mode, backend=backend)) as ranks:
        assert measure(ranks, dequantized, random_prompts(211, (19,)), max_tokens=2) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("mode", OWN_SCHEMES)
def test_a_replacement_rank_quantizes_only_what_the_cache_has_lost(nine_heads, cache, rounded, mode):
    first = floats(nine_heads, 1, 2, quantization=mode)
    rounded.clear()
    np.testing.assert_equal(floats(nine_heads, 1, 2, quantization=mode), first)
    assert not rounded
    cut, emptied, zeroed, *_ = sorted(cache.glob("*/*"))
    cut.write_bytes(cut.read_bytes()[:-9])
    emptied.write_bytes(b"")
    zeroed.write_bytes(bytes(64) + zeroed.read_bytes()[64:])
    for _ in range(2):
        np.testing.assert_equal(floats(nine_heads, 1, 2, quantization=mode), first)
        assert len(rounded) == 3


def change_one_value(folder, value):
    tensors = load_file(folder / SINGLE_FILE)
    tensors[DOWN][0, 0] = value
    save_file(tensors, folder / SINGLE_FILE)


def test_an_edit_is_not_answered_from_the_cache(nine_heads, tmp_path):
    model = shutil.copytree(nine_heads, tmp_path / "model")
    floats(model, quantization="int8")
    change_one_value(model, 127)
    assert floats(model, quantization="int8")["down", 1, 0][0, 0] == 127


@pytest.mark.parametrize(
    ("mode", "value"), [("int8", np.nan), ("fp8", np.inf), ("int4", np.nan), ("int4", np.inf), ("int4", 1e9)]
)
def test_a_weight_that_cannot_be_quantized_is_refused_by_name(nine_heads, tmp_path, mode, value):
    model = shutil.copytree(nine_heads, tmp_path / "model")
    change_one_value(model, value)
    with pytest.raises(ModelError, match="layer 1's down weight has values too large or not finite"):
        read_shard(model, quantization=mode)


@pytest.mark.parametrize("trouble", ["unwritable", "nearly full", "filled midway"])
def test_a_disk_that_takes_no_cache_costs_one_warning(nine_heads, cache, monkeypatch, caplog, trouble):
    def no_space(*_):
        raise OSError("No space left on device")

    wanted = floats(nine_heads, quantization="int8")
    shutil.rmtree(cache)
    if trouble == "unwritable":
        cache.write_text("a file in the folder's place stops root too")
    elif trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    else:
        monkeypatch.setattr(disk_cache.zlib, "crc32", no_space)
    np.testing.assert_equal(floats(nine_heads, quantization="int8"), wanted)
    assert caplog.text.count("Cannot keep quantized weights") == 1
    assert not list(cache.glob("*/*"))


def test_a_model_that_has_long_been_unused_leaves_the_cache(nine_heads, cache):
    for name in ("old", "recent"):
        (cache / name).mkdir(parents=True)
    os.utime(cache / "old", (0, 0))
    read_shard(nine_heads, quantization="int8")
    assert not (cache / "old").exists()
    assert (cache / "recent").exists()


def test_a_crowded_disk_loses_the_oldest_models_until_it_has_room(nine_heads, cache, monkeypatch):
    for hours, name in enumerate(("loading", "newer", "older")):
        (cache / name).mkdir(parents=True)
        os.utime(cache / name, (time.time() - 2 * hours * 3600,) * 2)

    def disk_usage(_):
        return SimpleNamespace(total=2**40, free=2**36 if (cache / "older").exists() else 2**39)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    read_shard(nine_heads, quantization="int8")
    assert [(cache / name).exists() for name in ("loading", "newer", "older")] == [True, True, False]
