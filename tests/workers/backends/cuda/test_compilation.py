import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lockstep.workers.backends.cuda.backend import CudaBackend
from lockstep.workers.backends.cuda.kernels.fp8_products import load_fp8
from lockstep.workers.backends.cuda.kernels.matmul import Matmuls
from lockstep.workers.backends.cuda.kernels.tiling import plan_attention
from lockstep.workers.backends.cuda.packing import pack_matrices
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.rope import Rope
from lockstep.workers.ops.attention import Heads
from lockstep.workers.ops.experts import Routing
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
    ("capability", "coding"), [(86, "int4"), (90, "int4"), (80, "fp8"), (89, "fp8"), (86, "ragged")]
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
