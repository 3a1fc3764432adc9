import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lockstep.workers.protocol.block_tables import NULL_BLOCK, BlockTables, DigestedTables

SHAPE = (2, 4, 5)
SLOTS = np.arange(SHAPE[1], dtype=np.int32)

places = st.tuples(*(st.integers(0, size - 1) for size in SHAPE))


def numbered_tables():
    tables = BlockTables(*SHAPE)
    tables.edit(np.array([(*place, block) for block, place in enumerate(np.ndindex(SHAPE), 1)], np.int32))
    return tables


@given(places, st.integers(-(2**31), 2**31 - 1))
def test_any_one_wrong_entry_changes_the_digest(place, block):
    tables = numbered_tables()
    right, before = tables.array[place], tables.digest(SLOTS, SHAPE[2])
    tables.array[place] = block
    assert (tables.digest(SLOTS, SHAPE[2]) == before) == (block == right)


@given(places, places)
def test_two_entries_that_change_places_change_the_digest(one, other):
    tables = numbered_tables()
    before = tables.digest(SLOTS, SHAPE[2])
    tables.array[one], tables.array[other] = tables.array[other], tables.array[one]
    assert (tables.digest(SLOTS, SHAPE[2]) == before) == (one == other)


def test_clearing_a_slot_leaves_the_others():
    tables = numbered_tables()
    others = tables.digest(SLOTS[1:], SHAPE[2])
    tables.clear(0)
    assert (tables.array[:, 0] == NULL_BLOCK).all()
    assert tables.digest(SLOTS, SHAPE[2]) == others


@given(
    st.lists(
        st.lists(st.tuples(*(st.integers(0, top) for top in (1, 2, 3, 2**31 - 1))), max_size=6) | st.integers(0, 2)
    )
)
def test_a_digest_that_is_kept_up_edit_by_edit_is_that_of_the_whole_array(changes):
    both, slots = (BlockTables(2, 3, 4), DigestedTables(2, 3, 4)), np.array([2, 0], np.int32)
    for change in changes:
        for tables in both:
            if isinstance(change, int):
                tables.clear(change)
            else:
                tables.edit(np.array(change, np.int32).reshape(-1, 4))
        assert both[0].digest(slots, 4) == both[1].digest(slots, 4)
