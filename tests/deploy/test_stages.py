"""From `--pipeline-parallel-size` to the layers of each stage."""

import json
import logging
from itertools import accumulate, combinations, pairwise

import pytest

from lockstep.deploy.commands.cli import main, parse_settings
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.stages import PARTITION
from lockstep.deploy.errors import SettingsError
from lockstep.deploy.runtime import start_log
from tests.deploy.shapes import GLM_5, LLAMA_70B, MIXTURE, SMALL_WITH_LARGE_HEAD


@pytest.fixture
def configure(tmp_path):
    def configure(config, flags, gpus=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        settings = parse_settings(["serve", str(tmp_path), "--load-format", "dummy", *flags.split()])
        return configure_server(settings, inspect_model(settings, download_weights=False), gpus)

    return configure


@pytest.fixture
def layers(configure):
    return lambda *given: configure(*given).group.worker.stage_layers


@pytest.mark.parametrize(
    ("flags", "gpus", "ranks", "fewest"),
    [
        ("-pp 3 -tp 2 --min-tensor-parallel-size 1", 0, 6, 3),
        ("-pp 2 -tp auto", 0, 2, None),
        ("-pp 3 -tp auto", 0, 3, None),
        ("-pp 2 -tp auto -dp 2", 13, 6, None),
    ],
)
def test_a_group_counts_the_ranks_of_all_its_stages(configure, flags, gpus, ranks, fewest):
    group = configure(LLAMA_70B, flags, gpus).group
    assert (group.size, group.min_size) == (ranks, fewest)


def test_the_start_log_gives_the_ranks_of_one_stage_and_the_cuts(configure, monkeypatch, caplog):
    monkeypatch.setattr(start_log, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO, __name__)
    start_log.log_resolved(configure(LLAMA_70B, "-pp 2 -tp 3"))
    assert "--tensor-parallel-size 3" in caplog.text and "2 pipeline stages have 40 + 40 layers" in caplog.text


@pytest.mark.parametrize("stages", [2, 3, 4, 7])
def test_the_busiest_stage_of_a_small_model_has_the_least_work_that_any_cut_gives(layers, stages):
    hidden, inner, count = (
        SMALL_WITH_LARGE_HEAD[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    work = [4 * hidden * hidden + 3 * hidden * inner] * count
    work[-1] += SMALL_WITH_LARGE_HEAD["vocab_size"] * hidden

    def busiest(bounds):
        return max(sum(work[start:stop]) for start, stop in pairwise(bounds))

    found = layers(SMALL_WITH_LARGE_HEAD, f"-pp {stages}")
    assert len(found) == stages and min(found) >= 1 and sum(found) == count
    least = min(busiest([0, *cuts, count]) for cuts in combinations(range(1, count), stages - 1))
    assert busiest(accumulate(found, initial=0)) == least


def test_layers_of_experts_are_shared_out_by_their_bytes(layers):
    """The three dense layers are as much work as the others, and a twentieth of the bytes."""
    first, *others = layers(MIXTURE, "-pp 4")
    assert max(first - 3, *others) == 15 and others[-1] < 15


def test_a_drafter_takes_the_place_of_layers_in_the_last_stage(layers):
    drafted = layers(MIXTURE, "-pp 2 -sc.method mtp -sc.num_speculative_tokens 2")
    assert drafted[-1] < layers(MIXTURE, "-pp 2")[-1]


def test_no_stage_starts_at_a_layer_that_shares_an_indexer(layers):
    for stages in (2, 3, 4):
        starts = accumulate(layers(GLM_5, f"-pp {stages}")[:-1])
        assert {GLM_5["indexer_types"][start] for start in starts} == {"full"}


def test_only_a_model_with_experts_is_told_to_keep_them_whole(configure):
    cases = [(MIXTURE, "-ep"), (MIXTURE, ""), (LLAMA_70B, "-ep")]
    assert [configure(*case).group.worker.model.expert_parallel for case in cases] == [True, False, False]


def test_vllms_variable_fixes_the_cuts_of_a_model_with_stages(layers, monkeypatch):
    monkeypatch.setenv(PARTITION, "79, 1")
    assert (layers(LLAMA_70B, "-pp 2"), layers(LLAMA_70B, "")) == ([79, 1], None)


@pytest.mark.parametrize(
    ("config", "stages", "partition", "reason"),
    [
        (LLAMA_70B, 81, "", "--pipeline-parallel-size is 81, but this model has 80 layers: use at most 80"),
        (GLM_5, 5, "", "only at the 4 that have an indexer of their own"),
        (LLAMA_70B, 2, "40;40", "as in 31,30, not '40;40'"),
        (LLAMA_70B, 3, "40,40", "one number for each stage"),
        (LLAMA_70B, 2, "81,-1", "at least one layer"),
        (LLAMA_70B, 2, "40,41", "adds up to 81 layers, but this model has 80"),
        (GLM_5, 2, "5,7", "layer 5 shares .* cut after 3 or 6 layers"),
    ],
)
def test_serve_and_plan_refuse_stages_that_cannot_be_cut(
    configure, monkeypatch, tmp_path, capsys, config, stages, partition, reason
):
    monkeypatch.setenv(PARTITION, partition)
    with pytest.raises(SettingsError, match=reason) as refusal:
        configure(config, f"-pp {stages}")
    assert main(["plan", str(tmp_path), "-pp", str(stages)]) == 2
    assert str(refusal.value) in capsys.readouterr().err
