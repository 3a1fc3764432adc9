from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_check.paged import PagedProblem
from benchmarks.gpu_check.twins import LLAMA_LIKE, make_context
from tests.workers.backends.cuda.driving import GPT2, LLAMA, Driver
from tests.workers.backends.cuda.offline import CHIPS, compiling_for, every_kernel
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.kernels.matmul import invariant_linear
from workers.backends.cuda.kernels.tiling import Heads, plan_attention
from workers.loading.tensors import Weight
from workers.sampling import SamplingParams

pytestmark = [pytest.mark.triton]
COMPILES = True

CPU = torch.device("cpu")
LLAMA_8B = replace(
    LLAMA_LIKE,
    vocab_size=128_256,
    hidden_size=4096,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    mlp_size=14_336,
    rope_frequencies=(1.0,) * 64,
)


class NoWeights:
    def read(self, role, layer=0):
        return Weight(torch.zeros(1, 1).numpy(), None)


def assert_fit(compiled, chip):
    assert compiled
    for kernel in compiled.values():
        assert kernel.asm["cubin"] and kernel.metadata.target.arch == chip.capability
        assert kernel.metadata.shared <= chip.shared_bytes, kernel.name


@pytest.mark.parametrize("capability", CHIPS)
def test_every_kernel_compiles_in_bfloat16_within_the_chips_shared_memory(capability):
    with compiling_for(CHIPS[capability]) as compiled:
        CudaBackend(make_context(LLAMA_8B, dtype="bfloat16"), NoWeights())
        invariant_linear(*torch.zeros((2, 16, 4096), dtype=torch.bfloat16), None)
    assert {kernel.name for kernel in compiled.values()} == every_kernel()
    assert_fit(compiled, CHIPS[capability])


@pytest.mark.parametrize(
    ("capability", "every_option"),
    [(80, False), (86, False), (90, False), (86, True), (89, True), (90, True)],
)
def test_attention_at_the_largest_head_size_fits_too(capability, every_option):
    """sm_89 has the tilings and the shared memory of sm_86, and differs from it only in reading fp8."""
    options = {"fp8": True, "window": 512, "soft_cap": 50.0} if every_option else {}
    plan = plan_attention(Heads(16, 8, 256, group=2), 2, CHIPS[capability], invariant=every_option)
    with compiling_for(CHIPS[capability]) as compiled:
        PagedProblem(plan, [(0, 12), (5, 1)], CPU, torch.bfloat16, **options).run()
    assert_fit(compiled, CHIPS[capability])


def test_prefill_on_hopper_uses_its_tensor_cores_and_loads_keys_two_turns_ahead():
    with compiling_for(CHIPS[90]) as compiled:
        CudaBackend(make_context(LLAMA_8B, dtype="bfloat16"), NoWeights())
    (prefill,) = (one for one in compiled.values() if one.name == "_attend" and one.metadata.num_warps == 8)
    assert "wgmma" in prefill.asm["ptx"]
    assert "memdesc<3x128x128xbf16" in prefill.asm["ttgir"]


@pytest.mark.parametrize(
    ("model", "options"),
    [(LLAMA, {"dtype": "bfloat16"}), (GPT2, {"dtype": "float16", "kv_cache_dtype": "fp8", "deterministic": True})],
    ids=["llama", "gpt2 with every option"],
)
def test_nothing_is_compiled_once_the_weights_are_in_but_a_matmul_in_the_rehearsal(tmp_path, model, options):
    with compiling_for(CHIPS[86]) as compiled:
        driver = Driver(tmp_path, model, **options)
        loaded = set(compiled)
        driver.backend.rehearse()
        assert {compiled[key].name for key in set(compiled) - loaded} <= {"_linear"}
        rehearsed = set(compiled)
        driver.begin_epoch()
        for slot, length in enumerate([16, 1, 7]):
            driver.admit(slot, [1] * length, SamplingParams(logprobs=1), score_from=1)
        for step in ({0: 16}, {1: 1}, {0: 1, 1: 1, 2: 7}, {0: 1, 1: 1, 2: 1}):
            driver.launch(step)
        assert set(compiled) == rehearsed
    assert_fit(compiled, CHIPS[86])
