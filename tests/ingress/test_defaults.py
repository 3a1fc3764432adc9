import pytest

from lockstep.cluster.ingress.inputs.defaults import load_defaults
from tests.ingress.serving import COMPLETIONS, config_for, serve


def test_the_checkpoint_gives_what_a_request_leaves_out(pieces):
    request = pieces.request_for(COMPLETIONS, prompt="Hello", top_p=1, stop_token_ids=[9])
    assert (request.sampling.temperature, request.sampling.top_p) == (0.6, 1)
    assert request.stop_token_ids == [2, 7, 9]


def test_neutral_defaults_keep_the_checkpoints_end_tokens(folders):
    defaults = load_defaults(config_for(folders["pieces"], generation_config="vllm"), None)
    assert (defaults.sampling, defaults.end_tokens) == ({}, {2, 7})


def test_end_tokens_fall_back_to_the_model_and_the_tokenizer(folders, tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": [4, 50256]}')
    assert load_defaults(config_for(folders["pieces"], model_folder=tmp_path), 5).end_tokens == {4, 5}


def test_defaults_from_another_folder_are_checked_at_start(folders, tmp_path):
    config = config_for(folders["pieces"], generation_config=str(tmp_path))
    with pytest.raises(ValueError, match="does not exist"):
        load_defaults(config, None)
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    assert load_defaults(config, None).sampling == {"top_k": 5}
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0}')
    with pytest.raises(ValueError, match="repetition_penalty"):
        load_defaults(config, None)


def test_unseeded_prompts_get_seeds_that_differ_and_follow_from_the_servers(folders):
    def seeds():
        with serve(folders["pieces"], seed=3) as served:
            served.reply(COMPLETIONS, prompt=["Hello", "Hello"])
            return [request.sampling.seed for request in served.source.requests]

    first = seeds()
    assert first[0] != first[1]
    assert seeds() == first
