import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from lockstep.workers.backends.cuda.backend import CudaBackend
from lockstep.workers.backends.cuda.harness import CudaHarness
from lockstep.workers.backends.cuda.kernels import indexer
from lockstep.workers.backends.cuda.kernels.fp8_products import load_fp8
from lockstep.workers.backends.cuda.kernels.grouped import sort_choices
from lockstep.workers.backends.cuda.kernels.matmul import Matmuls, Parameters
from lockstep.workers.backends.cuda.kernels.routing import mix, route
from lockstep.workers.backends.cuda.kernels.rowwise import activate
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.batch import Batch
from lockstep.workers.decoder.trace import trace
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.delta_net import GatedDeltaNet
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.indexer import Indexer
from lockstep.workers.layers.latent_attention import LatentAttention
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.mamba import Mamba2
from lockstep.workers.layers.mlp import Mlp
from lockstep.workers.layers.norm import NormSpec
from lockstep.workers.layers.rope import Rope
from lockstep.workers.loading.dummy import DummyWeights
from lockstep.workers.ops.attention import Heads
from lockstep.workers.ops.experts import Routing, mix_experts
from lockstep.workers.ops.linear import embed, linear, linear_by_head, linear_to_float32
from lockstep.workers.ops.norm import add_norm
from lockstep.workers.ops.span_norm import Span, Spans
from lockstep.workers.protocol.sampling import SamplingParams
from lockstep.workers.protocol.tuning import ANY
from lockstep.workers.weights import Weight
from tests.workers.backends.cuda.driving import GPT2, LLAMA, Driver
from tests.workers.backends.cuda.matmul_cases import Coding, in_groups, random_weight
from tests.workers.backends.cuda.offline import CHIPS, compiling_for, every_kernel
from tests.workers.backends.cuda.paged import PagedProblem
from tests.workers.backends.cuda.twins import make_context, model_of

pytestmark = [pytest.mark.triton]
COMPILES = True

CPU = torch.device("cpu")
WITH_EVERY_KERNEL = replace(
    model_of(Attention(32, 8, 128, Rope((1.0,) * 64))), vocab_size=128_256, hidden_size=4096, logit_cap=30.0
).with_layers(feed_forward=Experts(Routing(8, 2, True), 14_336, "silu"))
_NORM, _ROPE = NormSpec("rms", 1e-6), Rope((1.0,) * 32)
OF_2026 = replace(
    WITH_EVERY_KERNEL,
    layers=(
        LayerSpec(LatentAttention(16, 1536, 512, 128, 128, _ROPE, True, 0.1, Indexer(64, 128, 16, False)), None, _NORM),
        LayerSpec(GatedDeltaNet(48, 16, 128, 128, 4, 1e-6), Mlp(64, "clamped_swiglu"), _NORM),
        LayerSpec(Mamba2(64, 8, 128, 64, 4, 1e-5), None, _NORM),
        LayerSpec(None, Experts(Routing(256, 8, True, True, 8, 4), 64, "relu2", gated=False), _NORM),
    ),
)
WINDOWED_MIXTURE = LLAMA | {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "use_sliding_window": True,
    "sliding_window": 8,
}
CODINGS = {
    "int4": Coding("int4", in_groups(1024, 128), zero_points=True),
    "fp8": Coding("fp8", in_groups(1024, 128)),
    "mxfp4": Coding("mxfp4", in_groups(1024, 32)),
    "nvfp4": Coding("nvfp4", in_groups(1024, 16)),
    "ragged": Coding("int8", in_groups(1024, 27), zero_points=True, scattered=True),
}


class NoWeights:
    def read(self, role, layer=0, expert=0):
        return Weight(torch.zeros(16, 64).numpy(), None)


def launch_packed(chip, coding, *row_counts):
    weight = random_weight(256, 1024, coding)
    matrix = pack_matrices([weight.values], [weight.quant], None, CPU, chip.native_fp8)
    for rows in row_counts:
        x = torch.zeros((rows, 1024), dtype=torch.bfloat16)
        with mock.patch("torch.nn.functional.linear"):
            Matmuls(chip, invariant=False).linear(x, matrix)


def launch_fp8(chip, block, rows):
    weight = random_weight(256, 1024, Coding("fp8", in_groups(1024, block)))
    matrix = load_fp8([weight.values], [weight.quant], None, CPU)
    Matmuls(chip, invariant=False).linear(torch.zeros((rows, 1024), dtype=torch.bfloat16), matrix)


def launch_layers(spec):
    context = make_context(spec, dtype="bfloat16")
    harness = CudaHarness(context)
    harness.begin_step(Batch(*np.array([[0, 1], [0, 0], [1, 17]], np.int32)))
    for call in trace(spec, context.shard, 64, DummyWeights(spec, context.shard), harness.ops):
        if call.operation is mix_experts:
            route(torch.zeros((1, 256), dtype=torch.bfloat16), call.arguments[4], call.arguments[7])
        elif call.operation is linear_to_float32:
            x = torch.zeros((256, 4096), dtype=torch.bfloat16)
            harness.ops.linear_to_float32(x[:1], Parameters(x, None))
        elif call.operation not in (embed, linear, linear_by_head, add_norm):
            call.run(harness.ops, *(torch.zeros((18, width), dtype=torch.bfloat16) for width in call.widths))
    x, tokens, table = torch.zeros((1, 128), dtype=torch.bfloat16), *torch.zeros((2, 1, 4), dtype=torch.int32)
    indexer.choose(x, x[:, :1], tokens, table, x, 16, table, programs=2)
    harness.ops.mean_squares(
        torch.zeros((1, 6144), dtype=torch.bfloat16), Spans((Span(0, 6144, 6144),), torch.zeros(3))
    )


def whole_routes(held):
    return route(torch.zeros((1, 8), dtype=torch.bfloat16), Routing(8, 2, True).holding(held), torch.zeros((2, 8)))


def assert_fit(compiled, chip):
    assert compiled
    for kernel in compiled.values():
        assert kernel.asm["cubin"] and kernel.metadata.target.arch == chip.capability
        assert kernel.metadata.shared <= chip.shared_bytes, kernel.name


@pytest.mark.parametrize("capability", CHIPS)
def test_every_kernel_compiles_in_bfloat16_within_the_chips_shared_memory(capability):
    with compiling_for(CHIPS[capability]) as compiled:
        tuning = {ANY: {"flash_from_rows": 1, "grouped_from_rows": 1}}
        CudaBackend(make_context(WITH_EVERY_KERNEL, dtype="bfloat16", tuning=tuning), NoWeights())
        launch_packed(CHIPS[capability], CODINGS["int4"], 1, 300)
        if capability >= 89:
            launch_fp8(CHIPS[capability], 128, 1)
        launch_layers(OF_2026)
        sort_choices(whole_routes(range(3, 5))).gather(torch.zeros((1, 4096), dtype=torch.bfloat16))
    assert every_kernel() - {kernel.name for kernel in compiled.values()} == (
        set() if capability >= 89 else {"_round_rows"}
    )
    assert_fit(compiled, CHIPS[capability])


@pytest.mark.parametrize(
    ("capability", "size", "every_option"),
    [
        *((capability, size, False) for capability in (80, 86, 90, 100) for size in (256, 512)),
        *((capability, 256, True) for capability in (86, 89, 90)),
        (89, 512, True),
    ],
)
def test_attention_at_the_largest_head_sizes_fits_too(capability, size, every_option):
    """sm_89 has the tilings and the shared memory of sm_86, and differs from it only in reading fp8."""
    options = {"fp8": True, "window": 512, "soft_cap": 50.0} if every_option else {}
    plan = plan_attention(Heads(16, 8, size, group=2), 2, CHIPS[capability], invariant=every_option)
    with compiling_for(CHIPS[capability]) as compiled:
        PagedProblem(plan, [(0, 12), (5, 1)], CPU, torch.bfloat16, **options).run()
    assert_fit(compiled, CHIPS[capability])


@pytest.mark.parametrize(
    ("capability", "coding"),
    [
        (86, "int4"),
        (90, "int4"),
        (80, "fp8"),
        (89, "fp8"),
        (86, "ragged"),
        (80, "nvfp4"),
        (90, "mxfp4"),
        (100, "nvfp4"),
    ],
)
def test_the_wide_matmul_fits_and_no_turn_waits_for_a_scale(capability, coding):
    with compiling_for(CHIPS[capability]) as compiled:
        launch_packed(CHIPS[capability], CODINGS[coding], 40)
    assert_fit(compiled, CHIPS[capability])
    (matmul,) = (one for one in compiled.values() if one.name == "_linear")
    loop = matmul.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
    assert "async_copy_global_to_local" in loop
    assert coding == "ragged" or "tt.load" not in loop
    products, added_to = zip(*re.findall(r"(%\w+) = tt\.dot %\w+, %\w+, (%\w+)", matmul.asm["ttir"]), strict=True)
    assert not set(products) & set(added_to), "Triton miscompiles such a chain from sm_100 on"


@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("capability", [89, 90, 100])
def test_an_fp8_product_runs_on_the_tensor_cores_in_fp8(capability, block):
    with compiling_for(CHIPS[capability]) as compiled:
        launch_fp8(CHIPS[capability], block, 40)
    assert_fit(compiled, CHIPS[capability])
    (matmul,) = (one for one in compiled.values() if one.name == "_linear")
    assert re.search(r"mma.*(e4m3\.e4m3|f8f6f4)", matmul.asm["ptx"])


@pytest.mark.parametrize(("capability", "held"), [(80, range(7, 8)), (90, range(3, 5))])
def test_the_kernels_that_skip_other_ranks_experts_compile(capability, held):
    chip, weight = CHIPS[capability], random_weight(256, 1024, CODINGS["fp8"])
    parts = [weight.values] * len(held), [weight.quant] * len(held), None, CPU
    matrices = load_fp8(*parts) if chip.native_fp8 else pack_matrices(*parts, False)
    with compiling_for(chip) as compiled:
        routes = whole_routes(held)
        inner = activate(torch.zeros((2, 2048), dtype=torch.bfloat16), "silu", True, routes.wanted)
        mix(Matmuls(chip, invariant=False).experts(inner, matrices, routes), routes)
    assert {"_activate", "_add_parts", "_linear", "_mix"} <= {kernel.name for kernel in compiled.values()}
    assert_fit(compiled, chip)


def test_prefill_on_hopper_uses_its_tensor_cores_and_loads_keys_two_turns_ahead():
    with compiling_for(CHIPS[90]) as compiled:
        CudaBackend(make_context(WITH_EVERY_KERNEL, dtype="bfloat16"), NoWeights())
    (prefill,) = (one for one in compiled.values() if one.name == "_attend" and one.metadata.num_warps == 8)
    assert "wgmma" in prefill.asm["ptx"]
    assert "memdesc<3x128x128xbf16" in prefill.asm["ttgir"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (WINDOWED_MIXTURE, {"dtype": "bfloat16", "quantization": "int4", "enforce_eager": True}),
        (GPT2, {"dtype": "float16", "kv_cache_dtype": "fp8", "deterministic": True}),
    ],
    ids=["a mixture in int4", "gpt2 with every option"],
)
def test_nothing_is_compiled_once_the_weights_are_in(tmp_path, model, options):
    with compiling_for(CHIPS[86]) as compiled:
        driver = Driver(tmp_path, model, **options)
        loaded = set(compiled)
        driver.backend.rehearse()
        driver.begin_epoch()
        for slot, length in enumerate([16, 1, 7]):
            driver.admit(slot, [1] * length, SamplingParams(logprobs=1), score_from=1)
        for step in ({0: 16}, {1: 1}, {0: 1, 1: 1, 2: 7}, {0: 1, 1: 1, 2: 1}):
            driver.launch(step)
        assert set(compiled) == loaded
    assert_fit(compiled, CHIPS[86])
