"""`--speculative-config` with a draft model or an MTP head, from the flag to the plan."""

import json

import pytest

from lockstep.deploy.commands.cli import main, parse_settings
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.errors import SettingsError
from lockstep.workers.errors import ModelError
from tests import oracle
from tests.deploy.shapes import LLAMA_70B

LLAMA_1B = LLAMA_70B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "tie_word_embeddings": True}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
DEEPSEEK_V3 |= {"num_hidden_layers": 61, "num_attention_heads": 128, "num_nextn_predict_layers": 1}
QWEN3_5 = LLAMA_1B | {"model_type": "qwen3_5_text"}


@pytest.fixture
def folder_of(tmp_path):
    def write(name, config, vocabulary=None):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        if vocabulary:
            (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
        return str(folder)

    return write


def settings_of(model, speculation, *flags):
    return parse_settings(["serve", str(model), "--speculative-config", json.dumps(speculation), *flags])


def configure(model, speculation, *flags):
    settings = settings_of(model, speculation, "--load-format", "dummy", *flags)
    return configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)


@pytest.mark.parametrize(
    ("given", "method", "tokens"),
    [
        ({"model": "small", "draft_tensor_parallel_size": 1}, "draft_model", 4),
        ({"method": "draft_model", "model": "small", "num_speculative_tokens": 5}, "draft_model", 5),
        ({"method": "mtp", "model": None}, "mtp", 2),
        ({"method": "deepseek_mtp", "num_speculative_tokens": 1}, "mtp", 1),
        ({"method": "qwen3_next_mtp"}, "mtp", 2),
    ],
)
def test_vllms_spellings_name_the_method_and_survive_being_saved(given, method, tokens):
    found = settings_of("m", given).speculative_config
    assert (found.method, found.num_speculative_tokens) == (method, tokens)
    assert settings_of("m", found.model_dump()).speculative_config == found


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "draft_model"}, "needs a model"),
        ({"num_speculative_tokens": 2}, "give a method"),
        ({"method": "mtp", "model": "other"}, 'model is for the method "draft_model"'),
        ({"model": "small", "prompt_lookup_max": 3}, 'prompt_lookup_max is for the method "ngram"'),
        ({"method": "eagle3", "model": "head"}, "'eagle3' is not supported"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "num_speculative_tokens"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(given, cause):
    with pytest.raises(SettingsError, match=cause):
        settings_of("m", given)


def test_the_ranks_get_the_draft_model_and_the_engine_its_cost(folder_of):
    small = folder_of("small", LLAMA_1B)
    config = configure(folder_of("large", LLAMA_70B), {"model": small, "quantization": "int8"})
    worker, speculation = config.group.worker, config.engine.speculation
    assert (worker.drafter.model.name, worker.drafter.quantization, worker.max_draft_tokens) == (small, "int8", 4)
    assert (speculation.method, speculation.draft_cost) == ("draft_model", pytest.approx(0.05 + 1.24 / 69.5, rel=0.01))


@pytest.mark.parametrize(
    ("model", "draft_model", "cause"),
    [
        (LLAMA_1B, LLAMA_70B, "hidden size is 8192, and the model's only 2048"),
        (LLAMA_70B, LLAMA_1B | {"vocab_size": 150_000}, "vocabulary is 150000"),
        (LLAMA_70B, LLAMA_1B | {"model_type": "bert"}, "it is an encoder"),
        (LLAMA_70B, QWEN3_5, "recurrent layers"),
        (LLAMA_70B, LLAMA_1B | {"num_attention_heads": 8}, "over 16 ranks, but it has only 8 query heads"),
        (LLAMA_70B, {"model_type": "unheard_of"}, "cannot use the draft model .*unheard_of"),
        (LLAMA_70B | {"model_type": "mistral", "sliding_window": 4096}, LLAMA_1B, "all of this one's have windows"),
        (LLAMA_70B, None, "is for Qwen3.5, DeepSeek and GLM, not llama"),
        (DEEPSEEK_V3 | {"num_nextn_predict_layers": 0}, None, "has no MTP head"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused_before_any_rank_starts(folder_of, model, draft_model, cause):
    asked = {"model": folder_of("draft", draft_model)} if draft_model else {"method": "mtp"}
    with pytest.raises(ModelError, match=cause):
        configure(folder_of("model", model), asked, "-tp", "16")


def test_a_draft_model_needs_the_same_tokenizer_but_for_a_few_tokens(folder_of):
    vocabulary = {str(token): token for token in range(100)}
    model = folder_of("model", LLAMA_70B, vocabulary)
    assert configure(model, {"model": folder_of("alike", LLAMA_1B, vocabulary | {"<tool>": 99})}).group.worker.drafter
    with pytest.raises(ModelError, match="100 of its 100 tokens have other ids"):
        configure(model, {"model": folder_of("other", LLAMA_1B, {name: 99 - at for name, at in vocabulary.items()})})


def test_a_checkpoint_that_transformers_saved_without_its_head_is_refused(tmp_path):
    settings = settings_of(oracle.save_random(tmp_path, "qwen3_5_text"), {"method": "mtp"})
    with pytest.raises(ModelError, match=r"cannot use the MTP head: .* has no tensor"):
        inspect_model(settings, download_weights=False)


@pytest.fixture
def first_rank(capsys):
    """Plan, and return the bytes of its weights and of a block."""

    def plan(model, speculation):
        main(["plan", model, "-sc", json.dumps(speculation), "-tp", "8", "--gpu-memory", "1024GiB", "--json"])
        report = json.loads(capsys.readouterr().out)
        return report["ranks"][0]["weight_bytes"], report["ranks"][0]["kv_bytes"] / report["kv_blocks"]

    return plan


def test_the_plan_adds_the_draft_models_weights_and_pages(folder_of, first_rank):
    large, small = folder_of("large", LLAMA_70B), folder_of("small", LLAMA_1B)
    alone = first_rank(large, {}), first_rank(small, {})
    assert first_rank(large, {"model": small}) == tuple(map(sum, zip(*alone, strict=True)))


def test_the_plan_adds_one_layer_for_an_mtp_head(folder_of, first_rank):
    """DeepSeek gives the head of V3 as 11.5 billion parameters, beside the embedding and the output head."""
    model = folder_of("model", DEEPSEEK_V3)
    (weights, block), (with_head, block_with_head) = first_rank(model, {}), first_rank(model, {"method": "mtp"})
    assert with_head - weights == pytest.approx(2 * (11.5e9 / 8 + 2 * 7168**2), rel=0.02)
    assert block_with_head / block == pytest.approx(62 / 61)
