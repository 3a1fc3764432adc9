"""Scheduler and pool under any order of arrival, finish, abort and preemption."""

from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.engine.rig import Rig, request

CONTEXT = 20

# A prompt is a start of one of two stems, so most share blocks.
arrivals = st.tuples(st.just("add"), st.integers(0, 1), st.integers(1, 12), st.integers(1, 8), st.booleans())
aborts = st.tuples(st.just("abort"), st.integers(0, 20))
steps = st.tuples(st.just("step"), st.integers(1, 4))


def audit(rig):
    """Count each block's holders afresh, from the running sequences and the steps in flight."""
    scheduler = rig.scheduler
    sequences = {*scheduler.running.values(), *(chunk.running for step in scheduler.in_flight for chunk in step.chunks)}
    holders = Counter(block for running in sequences for table in running.blocks.tables for block in table if block)
    assert holders == {block: count for block, count in enumerate(rig.pool.holders) if count}
    assert rig.pool.in_use == len(holders)
    assert len({running.slot for running in sequences}) == len(sequences)
    size = rig.config.block_size
    for running, start, count, _ in (chunk for step in scheduler.in_flight for chunk in step.chunks):
        written = running.blocks.tables[0][start // size : (start + count - 1) // size + 1]
        assert all(holders[block] == 1 for block in written), "a shared block is being written"


@settings(
    max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    block_size=st.sampled_from([1, 2, 4]),
    spare_blocks=st.integers(0, 4),
    budget=st.integers(1, 16),
    seats=st.integers(1, 6),
    events=st.lists(st.one_of(arrivals, aborts, steps), min_size=15, max_size=40),
)
def test_no_block_leaks_or_is_freed_early_and_every_request_ends(block_size, spare_blocks, budget, seats, events):
    num_blocks = CONTEXT // block_size + spare_blocks
    rig = Rig(
        num_blocks, max_model_len=CONTEXT, block_size=block_size, max_num_seqs=seats, max_num_batched_tokens=budget
    )
    wanted = []
    for number, event in enumerate(events, 1):
        match event:
            case ("add", stem, prompt_len, max_tokens, may_stop):
                wanted.append(request(number, range(stem, stem + prompt_len), max_tokens, range(16 * may_stop)))
                rig.add(wanted[-1])
            case ("abort", index) if wanted:
                rig.abort(wanted.pop(index % len(wanted)).id)
            case ("step", count):
                for _ in range(count):
                    rig.step(min(1, len(rig.in_flight)))
                    audit(rig)
        audit(rig)
    rig.run(lambda _: audit(rig))
    rig.assert_answered(*wanted)
    assert rig.engine.is_empty
    assert sorted(rig.pool.allocate() for _ in range(num_blocks)) == list(range(1, num_blocks + 1))
    assert rig.pool.free == 0
