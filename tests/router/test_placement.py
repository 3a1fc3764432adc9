from dataclasses import dataclass, field, replace

from lockstep.cluster.protocol.request import Request
from lockstep.cluster.router.placement import RecentPrefixes, choose_group, prefix_keys
from lockstep.workers.protocol.sampling import SamplingParams

LONG = Request("r", list(range(320)), 320, 1, SamplingParams(), [])
KEYS = prefix_keys(LONG)


@dataclass
class Group:
    load: int = 0
    prefixes: RecentPrefixes = field(default_factory=RecentPrefixes)
    last_turn: int = 0


def test_keys_agree_only_as_far_as_the_tokens_and_the_salt_do():
    prefixes = RecentPrefixes()
    prefixes.add(KEYS, room_tokens=1000)
    assert prefixes.share_of(prefix_keys(replace(LONG, tokens=[*range(160), *range(160)]))) == 0.5
    assert prefixes.share_of(prefix_keys(replace(LONG, tokens=[1, *range(1, 320)]))) == 0
    assert prefixes.share_of(prefix_keys(replace(LONG, cache_salt="other"))) == 0


def test_salts_that_were_chosen_to_share_a_checksum_share_no_key():
    assert not set(prefix_keys(replace(LONG, cache_salt="plumless"))) & set(
        prefix_keys(replace(LONG, cache_salt="buckeroo"))
    )


def test_a_prompt_is_forgotten_from_its_end_as_the_room_runs_out():
    prefixes = RecentPrefixes()
    prefixes.add(KEYS, room_tokens=320)
    prefixes.add([1, 2], room_tokens=320)
    assert prefixes.share_of(KEYS) == 0.8


def test_the_group_with_the_prompt_gets_it_unless_it_is_far_busier():
    cold, warm = Group(load=10), Group(load=25)
    warm.prefixes.add(KEYS, room_tokens=1000)
    assert choose_group([cold, warm], KEYS, "prefix") is warm
    assert choose_group([cold, warm], [], "prefix") is cold
    warm.load = 30
    assert choose_group([cold, warm], KEYS, "prefix") is cold


def test_equals_take_turns_and_round_robin_looks_at_nothing_else():
    for routing, groups in [("prefix", [Group(), Group(), Group()]), ("round_robin", [Group(9), Group(), Group(5)])]:
        chosen = [choose_group(groups, KEYS, routing) for _ in range(6)]
        assert list(map(id, chosen)) == list(map(id, groups * 2))
