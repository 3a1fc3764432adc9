"""Flash attention, FP8 products and grouped products: when each is taken, and what happens when one is wrong."""

import json
import pkgutil
from unittest import mock

import pytest
import torch

from lockstep.workers.backends.cuda import ops
from lockstep.workers.backends.cuda.choices import choose, fast_paths_of
from lockstep.workers.backends.cuda.kernels import flash, matmul
from lockstep.workers.backends.cuda.kernels.fp8_products import Fp8Matrix, round_rows
from lockstep.workers.layers.attention import Attention
from lockstep.workers.layers.experts import Experts
from lockstep.workers.ops.experts import Routing
from lockstep.workers.ops.linear import linear
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.protocol.tuning import ANY, FLASH_ATTENTION, FP8_PRODUCTS, GROUPED_PRODUCTS
from tests.workers.backends.cuda.cases import CASES
from tests.workers.backends.cuda.driving import LLAMA, Driver
from tests.workers.backends.cuda.matmul_cases import Coding, in_groups, random_weight
from tests.workers.backends.cuda.offline import CHIPS
from tests.workers.backends.cuda.test_backend import converse, logprobs_in
from tests.workers.backends.cuda.twins import LLAMA_LIKE, ROPE, Twins, make_context, model_of
from tests.workers.kernel_check.test_checks import failed, verdicts

pytestmark = [pytest.mark.triton]

CPU = torch.device("cpu")
EVEN = model_of(Attention(8, 2, 80, ROPE))
MIXTURE = EVEN.with_layers(feed_forward=Experts(Routing(4, 2, True), 64, "silu"))
EVERY_PATH = {ANY: {"flash_from_rows": 1, "grouped_from_rows": 1}}


@pytest.mark.parametrize(
    ("spec", "capability", "options", "paths"),
    [
        (EVEN, 80, {}, [FLASH_ATTENTION]),
        (EVEN, 86, {"quantization": "fp8"}, [FLASH_ATTENTION]),
        (EVEN, 89, {"quantization": "fp8"}, [FLASH_ATTENTION, FP8_PRODUCTS]),
        (EVEN, 89, {"quantization": "fp8", "deterministic": True}, [FP8_PRODUCTS]),
        (EVEN, 89, {"quantization": "fp8", "dtype": "float32"}, []),
        (EVEN, 89, {"quantization": "fp8", "failed_operations": [FP8_PRODUCTS]}, [FLASH_ATTENTION]),
        (EVEN, 90, {"tuning": {"no card": {"flash_from_rows": 9}}}, [FLASH_ATTENTION]),
        (EVEN, 90, {"tuning": {"another card": {"flash_from_rows": 9}}}, []),
        (EVEN, 80, {"placement": Placement(1, 3)}, []),
        (model_of(Attention(8, 2, 80, ROPE, score_cap=50.0)), 80, {}, []),
        (model_of(Attention(8, 2, 512, ROPE)), 80, {}, []),
        (MIXTURE, 90, {}, [GROUPED_PRODUCTS]),
        (MIXTURE, 100, {"dtype": "float16"}, []),
        (MIXTURE, 100, {"quantization": "int4"}, []),
        (MIXTURE, 89, {"tuning": EVERY_PATH}, [FLASH_ATTENTION]),
    ],
)
def test_a_path_is_taken_only_where_the_card_the_model_and_the_settings_allow(spec, capability, options, paths):
    context = make_context(spec, **{"device": "cuda", "dtype": "bfloat16"} | options)
    assert fast_paths_of(choose(context, CHIPS[capability])) == paths


@pytest.mark.parametrize(
    ("case", "function"),
    [
        ("flash attention", f"{flash.__name__}.attend"),
        ("flash attention, a window and an fp8 cache", f"{flash.__name__}.attend"),
        ("FP8 product, a scale for each token", "torch._scaled_mm"),
        ("FP8 product, in blocks", f"{matmul.__name__}.round_rows"),
        ("experts, FP8 products", f"{matmul.__name__}.round_rows"),
        ("experts, grouped products", "torch.nn.functional.grouped_mm"),
    ],
)
def test_the_case_for_a_path_takes_it(case, function):
    with mock.patch(function, wraps=pkgutil.resolve_name(function)) as call:
        CASES[case](CPU, torch.float16)
    assert call.called


def test_a_conversation_through_flash_attention_has_the_logprobs_of_the_paged_kernel(tmp_path):
    options = {"dtype": "float16", "enforce_eager": True}
    with mock.patch.object(flash, "attend", wraps=flash.attend) as call:
        found = converse(Driver(tmp_path, LLAMA, tuning=EVERY_PATH, **options))
    assert call.called
    assert logprobs_in(found) == pytest.approx(logprobs_in(converse(Driver(tmp_path, LLAMA, **options))), abs=5e-3)


def test_a_prefill_whose_past_outgrows_the_room_for_copies_stays_with_the_paged_kernel():
    twins = Twins(EVEN, CPU, torch.float16, tuning=EVERY_PATH, max_num_batched_tokens=12)
    taken = []
    for start in (36, 37):
        twins.begin_step({0: (start, 12)})
        taken.append(twins.cuda.flash_run is not None)
    assert taken == [True, False]


@pytest.mark.parametrize("blocks", [1, 3])
def test_activations_are_rounded_as_torch_rounds_them_and_a_row_that_is_not_finite_stays_so(blocks):
    x = torch.randn((4, 300), generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-2], [1], [9e3], [1]])
    x[1, 5], x[3, 0] = 3000, torch.nan
    rounded, scales = round_rows(x.half(), blocks, native_fp8=False)
    each = scales.T.repeat_interleave(128 if blocks > 1 else 300, 1)[:, :300]
    assert torch.equal(rounded[:3].float(), (x.half() / each)[:3].to(torch.float8_e4m3fn).float())
    assert rounded[:3].float().abs().amax(1).min() >= 128 and not scales[0, 3].isfinite()


def test_fp8_weights_whose_blocks_a_shard_cuts_keep_their_activations():
    twins = Twins(LLAMA_LIKE, CPU, torch.float16, quantization="fp8")
    weights = (random_weight(16, 200, Coding("fp8", in_groups(200, 128, first))) for first in (0, 64))
    assert [isinstance(twins.cuda.load_matrix(weight, linear), Fp8Matrix) for weight in weights] == [True, False]


def spoiled(owner, name, spoil):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given, **named: spoil(real(*given, **named)))


def check(folder, **options):
    """The table would send no step of the check's size to flash attention, or to a grouped product."""
    experts = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(LLAMA | experts))
    options |= {"backend": "cuda", "dtype": "float16", "tuning": {ANY: {"flash_from_rows": 10**6}}}
    # These kernels are left out only to save time.
    return verdicts(folder, Placement(threads=1), failed_operations=["sample", "embed", "add_norm"], **options)


def test_the_start_up_check_passes_sound_paths_and_blames_a_wrong_one_alone(tmp_path):
    with spoiled(flash, "attend", lambda rows: rows.roll(1, 0)):
        found = check(tmp_path, quantization="fp8")
    assert (list(failed(found)), FP8_PRODUCTS in found) == ([FLASH_ATTENTION], True)
    with spoiled(ops, "sort_choices", lambda groups: groups._replace(places=groups.places.flip(0))):
        found = check(tmp_path)
    assert (list(failed(found)), FLASH_ATTENTION in found) == ([GROUPED_PRODUCTS], True)


def test_the_start_up_check_finds_fp8_scales_that_go_to_the_wrong_rows(tmp_path):
    with spoiled(matmul, "round_rows", lambda pair: (pair[0], pair[1].flip(1))):
        assert list(failed(check(tmp_path, quantization="fp8"))) == [FP8_PRODUCTS]
