import re
import sys
from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest

from benchmarks.simulator import main
from lockstep.cluster.engine import scheduler
from lockstep.cluster.engine.adapter_slots import AdapterSlots
from lockstep.cluster.engine.cache.block_pool import BlockPool
from lockstep.cluster.engine.cache.hybrid import HybridCache
from lockstep.cluster.engine.cache.kv_cache import KvCache
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.engine.microbatches import Microbatches
from lockstep.cluster.engine.recovery import health, isolation
from lockstep.cluster.engine.recovery.isolation import Isolation
from lockstep.cluster.engine.scheduler import Scheduler
from lockstep.cluster.engine.sequence import Sequence
from lockstep.cluster.protocol.faults import FaultKind
from lockstep.cluster.protocol.request import Request
from lockstep.cluster.router.progress import Progress
from lockstep.workers.protocol.cache_kinds import PagedKv
from tests.simulator.scenario import OneWayKv
from tests.simulator.simulation import simulate

RUNS = sorted([(seed, 1) for seed in range(300)] + [(seed, 2 + seed % 3) for seed in range(0, 300, 4)])
"""Each a seed and a number of stages."""

EVENTS = [
    *(f"epochs ended: {kind}" for kind in ("died", "frozen", "digest", "raised", "device", "out_of_memory", "no_room")),
    *(f"poison failed alone: {kind}" for kind in ("raises", "kills", "hangs", "breaks_device", "non_finite")),
    *(f"ended: {end}" for end in ("length", "stop", "cancelled", "overloaded", "too_long")),
    "aborts with a step in flight",
    "adapters loaded",
    "adapters that failed to load",
    "blocks dropped from a table",
    "cache resets",
    "caches kept",
    "caches kept, with recurrent state",
    "new controllers on a kept cache",
    "starts inside a block",
    "controllers lost",
    "epochs ended: controller",
    "devices retired",
    "failures in a canary",
    "failures in a regroup",
    "groups grown back",
    "drafts",
    "drafts made ahead",
    "late results",
    "masks in time",
    "masks too late",
    "preemptions",
    "prefix cache hits",
    "resumed and started by priority",
    "resumptions",
    "accepted drafts",
    "seeds over the wire",
    "starts from a snapshot",
    "spells unhealthy",
    "steps planned in a burst",
    "steps that filled a pipeline",
    "steps with two adapters and the base",
    "unchunked prefills",
    "vectors",
]


def test_every_seed_passes_and_together_they_exercise_everything():
    tally = Counter()
    for run in RUNS:
        print("seed and stages", run)
        tally.update(simulate(*run))
    assert [event for event in EVENTS if not tally[event]] == []


def test_a_seed_gives_the_same_run_each_time():
    assert [simulate(seed) for seed in range(10)] == [simulate(seed) for seed in range(10)]


def keep_an_evicted_block_in_the_cache(allocate):
    def planted(pool):
        before = dict(pool._block_of)
        block = allocate(pool)
        pool._block_of = before
        return block

    return planted


def leave_a_shared_block_evictable(_):
    def planted(pool, block):
        pool.holders[block] += 1

    return planted


def write_to_a_page_that_is_kept(_):
    return lambda cache, pages, position: pages.kept.update({position: pages.current})


def keep_the_state_of_a_rejected_draft(_):
    return KvCache.rewind


def hash_a_block_without_its_prefix(_):
    return lambda sequence, index, size: repr(sequence.tokens[index * size : (index + 1) * size]).encode()


def never_free_a_sequence_that_ends_in_flight(remove):
    def planted(scheduler, request_id):
        if (running := scheduler.running.get(request_id)) is not None and running.steps_in_flight:
            running.blocks.tables = [[] for _ in running.blocks.tables]
        remove(scheduler, request_id)

    return planted


def take_results_of_any_epoch(commit):
    def planted(engine, result, now):
        # Only where the shapes match, so that nothing but the tokens can give it away.
        steps = engine._epoch.scheduler.in_flight if engine._epoch and engine.state == "ready" else None
        fits = steps and [int(chunk.samples) for chunk in steps[0].chunks] == list(map(len, result.tokens))
        commit(engine, replace(result, epoch=engine.stats().epoch) if fits else result, now)

    return planted


def resume_without_the_generated_tokens(remainder):
    return lambda progress: replace(remainder(progress), tokens=progress.request.tokens)


def blame_at_the_first_lone_failure(_):
    return lambda kind: 1


def clear_suspects_on_any_progress(_):
    return lambda self, request_id, computed: self.forget(request_id)


def keep_a_window_one_token_short(first_block_needed):
    return lambda kind, position, block_size: first_block_needed(kind, position + 1, block_size)


def rewind_any_cache(_):
    return property(lambda kind: True)


def chunk_every_prefill(_):
    return lambda prefills, budget: [(each, min(each.backlog, 1)) for each in prefills[:1] if budget and each.backlog]


def share_blocks_between_groups(_):
    return lambda cache, sequence, group, index: sequence.block_hash(index, cache._block_size)


def share_blocks_between_rope_factors(_):
    return lambda sequence: f"{sequence.request.cache_salt} {sequence.cache_resets}".encode()


def count_the_steps_in_flight_as_done(_):
    return lambda scheduler: scheduler.cache.hand_on({each: each.computed for each in scheduler.running.values()})


def take_every_cache_for_kept(begin_epoch):
    return lambda engine, offered: begin_epoch(engine, replace(offered, cache_kept=True))


def trust_memory_after_any_fault(_):
    return frozenset(get_args(FaultKind))


def never_reload_a_slot(plan_fields):
    def planted(slots, chunks):
        held, fields = set(slots._slots.values()), plan_fields(slots, chunks)
        for slot in held:
            fields.get("adapter_loads", {}).pop(slot, None)
        return fields

    return planted


def share_blocks_between_adapters(_):
    return property(lambda request: request.task.cache_key + request.cache_salt.encode())


def keep_back_some_samples(plan_fields):
    def planted(plugin, chunks):
        for running, *_ in chunks:
            running.sent += running.sent % 5 == 0
        return plan_fields(plugin, chunks)

    return planted


def promise_blocks_without_taking_them(_):
    return lambda cache, running, tokens: True


def do_nothing(_):
    return lambda *arguments: None


def put_every_resumed_request_first(_):
    return property(lambda request: request.resumed)


def resume_in_the_order_of_arrival(_):
    return property(lambda progress: 0)


def complaints():
    for run in RUNS:
        try:
            simulate(*run)
        except (AssertionError, IndexError) as error:  # A planted bug may also break the engine outright.
            yield str(error)


@pytest.mark.parametrize(
    ("owner", "name", "plant", "symptom"),
    [
        (BlockPool, "allocate", keep_an_evicted_block_in_the_cache, r"request \d+ got"),
        (BlockPool, "share", leave_a_shared_block_evictable, r"request \d+ got|freed twice"),
        (Sequence, "block_hash", hash_a_block_without_its_prefix, r"request \d+ got"),
        (PagedKv, "first_block_needed", keep_a_window_one_token_short, "not finite"),
        (OneWayKv, "can_rewind", rewind_any_cache, "computed again"),
        (HybridCache, "_keep", write_to_a_page_that_is_kept, r"request \d+ got|share a target"),
        (HybridCache, "rewind", keep_the_state_of_a_rejected_draft, r"request \d+ got"),
        (scheduler, "_share_among_prefills", chunk_every_prefill, "must not be chunked"),
        (KvCache, "_key", share_blocks_between_groups, r"request \d+ got"),
        (Sequence, "_root_hash", share_blocks_between_rope_factors, r"request \d+ got"),
        (AdapterSlots, "plan_fields", never_reload_a_slot, r"request \d+ got"),
        (Request, "cache_key", share_blocks_between_adapters, r"request \d+ got"),
        (Scheduler, "hand_on", count_the_steps_in_flight_as_done, r"request \d+ got"),
        (Engine, "begin_epoch", take_every_cache_for_kept, r"request \d+ got|innocent"),
        (health, "_HARMLESS_TO_MEMORY", trust_memory_after_any_fault, r"request \d+ got"),
        (Microbatches, "plan_fields", keep_back_some_samples, r"out of range|request \d+ got"),
        (KvCache, "reserve", promise_blocks_without_taking_them, "no block"),
        (Engine, "reset_prefix_cache", do_nothing, "was reset"),
        (Scheduler, "remove", never_free_a_sequence_that_ends_in_flight, "leaked"),
        (Engine, "commit", take_results_of_any_epoch, r"request \d+ got"),
        (Progress, "remainder", resume_without_the_generated_tokens, "gap or repeats"),
        (Request, "has_generated", put_every_resumed_request_first, "more urgent"),
        (Progress, "place", resume_in_the_order_of_arrival, "more urgent"),
        (isolation, "lone_failures_to_blame", blame_at_the_first_lone_failure, "innocent"),
        (Isolation, "record_progress", clear_suspects_on_any_progress, r"over \d+ failures"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, plant, symptom):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert any(re.search(symptom, complaint) for complaint in complaints())


def test_the_command_prints_a_failing_seed_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["simulator", "--first", "7", "--seeds", "1"])
    assert main() == 0
    monkeypatch.setattr(BlockPool, "release", lambda pool, blocks: None)
    assert main() == 1
    assert "seed 7 FAILED" in capsys.readouterr().out


def test_the_scores_of_a_sequence_whose_adapter_did_not_load_reach_no_other():
    assert simulate(11839, stages=1)["adapters that failed to load"]
