import pytest

from lockstep.cluster.engine.cache.block_pool import BlockPool
from lockstep.workers.protocol.block_tables import NULL_BLOCK


def cache(pool, *hashes):
    """Leave a prefix in the pool that no sequence holds."""
    blocks = [pool.allocate() for _ in hashes]
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_every_block_is_given_once_and_the_null_block_never():
    pool = BlockPool(5)
    blocks = {pool.allocate() for _ in range(5)}
    assert len(blocks) == 5 and NULL_BLOCK not in blocks
    assert (pool.free, pool.in_use) == (0, 5)


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    pool = BlockPool(1)
    block = pool.allocate()
    pool.share(block)
    pool.release([block])
    assert pool.free == 0
    pool.release([block])
    assert pool.free == 1


def test_a_second_free_is_caught():
    pool = BlockPool(1)
    blocks = cache(pool, b"a")
    with pytest.raises(AssertionError, match="freed twice"):
        pool.release(blocks)


def test_a_prefix_ends_at_its_first_missing_block():
    pool = BlockPool(3)
    first, _ = cache(pool, b"a", b"c")
    assert pool.find_prefix([b"a", b"b", b"c"]) == [first]


def test_blank_blocks_are_used_before_any_is_evicted():
    pool = BlockPool(2)
    cached = cache(pool, b"a")
    pool.allocate()
    assert pool.find_prefix([b"a"]) == cached


def test_eviction_takes_the_least_recently_used_prefix_from_its_tail():
    pool = BlockPool(4)
    used_again, unused = cache(pool, b"a", b"b"), cache(pool, b"x", b"y")
    for block in used_again:
        pool.share(block)
    pool.release(used_again)
    assert [pool.allocate() for _ in range(3)] == [unused[1], unused[0], used_again[1]]
    assert pool.find_prefix([b"x"]) == []
    assert pool.find_prefix([b"a", b"b"]) == used_again[:1]


def test_a_cached_block_that_is_shared_again_cannot_be_evicted():
    pool = BlockPool(2)
    head, tail = cache(pool, b"a", b"b")
    pool.share(tail)
    assert (pool.count_unheld([head, tail]), pool.free) == (1, 1)
    assert pool.allocate() == head


def test_of_two_equal_blocks_the_first_stays_cached():
    pool = BlockPool(2)
    first, second = cache(pool, b"a", b"a")
    assert pool.allocate() == second
    assert pool.find_prefix([b"a"]) == [first]
