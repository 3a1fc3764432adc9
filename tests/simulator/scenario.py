"""What one seed stands for: the settings, the requests, and the faults to come."""

from dataclasses import dataclass, replace
from random import Random
from typing import Literal, get_args

from lockstep.cluster.engine.config import BurstLimits, EngineConfig, Speculation
from lockstep.cluster.protocol.request import Grammar, Request
from lockstep.cluster.protocol.task import GENERATE, Task, pooling_task
from lockstep.workers.protocol.attachments import Adapter
from lockstep.workers.protocol.cache_kinds import PagedKv, RecurrentState
from lockstep.workers.protocol.cache_layout import BlockDemand
from lockstep.workers.protocol.config import ModelSource
from lockstep.workers.protocol.sampling import SamplingParams
from tests.simulator.model import FLAKY_ADAPTER, RECURRENT, VOCAB_SIZE, Poison, PoisonKind

Injection = Literal[
    "kill",
    "freeze",
    "corrupt_table",
    "exception",
    "out_of_memory",
    "flaky_device",
    "lose_node",
    "outage",
    "lose_controller",
    "controller_bug",
]


class OneWayKv(PagedKv):
    """Stands for recurrent state: a position that has been computed cannot be computed again."""

    @property
    def can_rewind(self) -> bool:
        return False


@dataclass(frozen=True)
class Client:
    """One API call: a request for each of its choices, whose ids are their sampling seeds."""

    arrives_at: int
    leaves_at: int | None
    """Both count the simulation's turns."""
    requests: list[Request]


@dataclass(frozen=True)
class Scenario:
    config: EngineConfig
    demand: BlockDemand
    num_blocks: int
    stages: int
    tensor_size: int
    tokens_that_fit: int
    """A larger step runs out of memory."""
    over_wire: bool
    clients: list[Client]
    poisons: dict[int, Poison]
    """By sampling seed."""
    injections: list[Injection]
    injection_rate: float
    """The chance, at each turn, of the next injection."""
    rope_switch: int | None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(kind.window for kind in self.demand.kinds) + (RECURRENT,) * (self.demand.states is not None)


def draw_scenario(rng: Random, stages: int) -> Scenario:
    """Each seed turns on only some faults, as a mix of all would hide the bugs that need a quiet moment."""
    config = EngineConfig(
        max_model_len=rng.randint(8, 40),
        block_size=rng.choice([1, 2, 3, 4, 8]),
        max_num_seqs=rng.choice([1, 2, 3, 4, 8, 8]),
        max_num_batched_tokens=rng.choice([3, 5, 8, 16, 64]),
        enable_prefix_caching=rng.random() < 0.85,
        max_waiting_seqs=rng.choice([4, 100, 100, 100]),
        recovery_timeout_s=100,
        prompt_tokens_beside_streams=rng.choice([0, 0, 2, 4]),
        pace_prefills=rng.random() < 0.5,
        bursts=rng.choice([None, BurstLimits(1e9, tokens_a_step=1)]),
        speculation=rng.choice([None, _speculation(rng.randint(1, 6))]),
    )
    window = rng.randint(2, 12)
    windows = rng.choice([(None,), (None,), (None,), (window,), (window, None), (None, window, window, 5)])
    kinds = tuple(map(rng.choice([PagedKv] * 4 + [OneWayKv]), windows))
    states = rng.choice([None, None, None, RecurrentState(1, rng.choice([1, 20, 1000]))])
    demand = BlockDemand(kinds, config.block_size, config.max_num_batched_tokens, states)
    tensor_size = rng.choice([1, 2, 2, 3])
    poison_rate, poisons = rng.choice([0, 0, 0.1, 0.3]), dict[int, Poison]()
    config, clients = _draw_tasks(rng, config, _draw_clients(rng, config))
    for client in clients:
        for index, request in enumerate(client.requests):
            if rng.random() < poison_rate:
                client.requests[index], poisons[request.sampling.seed] = _poisoned(rng, request, stages * tensor_size)
    all_chunked = all(request.task.chunked for client in clients for request in client.requests)
    injections = rng.sample(get_args(Injection), rng.randint(1, 5)) if rng.random() < 0.7 else ["kill"]
    return Scenario(
        config=config,
        demand=demand,
        num_blocks=int(demand.blocks(config.max_model_len) * rng.choice([1, 1, 1.5, 2, 8])),
        stages=stages,
        tensor_size=tensor_size,
        tokens_that_fit=rng.randint(1, 12) if rng.random() < 0.1 and all_chunked else config.max_num_batched_tokens,
        over_wire=rng.random() < 0.2,
        clients=clients,
        poisons=poisons,
        injections=rng.choices(injections, k=rng.choice([0, 1, 2, 4, 8, 16])),
        injection_rate=rng.choice([0.01, 0.03, 0.1, 0.3]),
        rope_switch=rng.choice([None, None, rng.randrange(2, config.max_model_len)]),
    )


def draw_cache_resets(rng: Random, clients: list[Client]) -> dict[int, str]:
    """Return the salt prefix that is reset at some turns. Each is just before an arrival, where it matters most."""
    return {client.arrives_at: rng.choice(["", "salt"]) for client in rng.choices(clients, k=rng.choice([0, 0, 2]))}


def _speculation(tokens: int) -> Speculation:
    return Speculation(tokens, 1, 3, method="ngram" if tokens % 2 else "draft_model", draft_cost=0.1)


def _draw_clients(rng: Random, config: EngineConfig) -> list[Client]:
    max_model_len, task_rate = config.max_model_len, rng.choice([0, 0, 0, 0.5])
    stems = [rng.choices(range(VOCAB_SIZE), k=max_model_len) for _ in range(2)]
    span, leaving_rate = rng.choice([1, 30, 200]), rng.choice([0, 0.1, 0.4])
    grammar_rate = rng.choice([0, 0, 0.5])
    priorities = rng.choice([[0], [-1, 0, 5]])
    clients, seed = [], 1  # The canary's seed is 0.
    for _ in range(rng.randint(1, 9)):
        prompt_len = rng.randint(2, max_model_len - 1)
        shared = rng.choice([prompt_len, rng.randint(0, prompt_len)])
        prompt = rng.choice(stems)[:shared] + rng.choices(range(VOCAB_SIZE), k=prompt_len - shared)
        score_from = rng.randint(1, prompt_len - 1) if rng.random() < 0.2 else None
        max_tokens = 0 if score_from and rng.random() < 0.5 else rng.randint(1, min(16, max_model_len - prompt_len))
        logprobs = 0 if score_from or rng.random() < 0.5 else None
        stops, salt = rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 8])), rng.choice(["", "", "", "salt"])
        temperature, grammar = rng.choice([0, 1]), Grammar("toy", []) if rng.random() < grammar_rate else None
        task = Task(rng.random() < 0.5, rng.random() < 0.5, rng.choice([b"", b"key"]))
        if rng.random() >= task_rate or prompt_len + max_tokens > config.max_num_batched_tokens:
            task = GENERATE
        requests, priority = [], rng.choice(priorities)
        for _ in range(rng.choice([1, 1, 1, 3])):
            sampling = SamplingParams(temperature, seed=seed, logprobs=logprobs)
            request = Request(str(seed), prompt, prompt_len, max_tokens, sampling, stops, salt, score_from)
            requests.append(replace(request, grammar=grammar, priority=priority, task=task))
            seed += 1
        arrives_at = rng.randrange(span)
        clients.append(
            Client(arrives_at, arrives_at + rng.randint(1, 80) if rng.random() < leaving_rate else None, requests)
        )
    return clients


def _draw_tasks(rng: Random, config: EngineConfig, clients: list[Client]) -> tuple[EngineConfig, list[Client]]:
    """Some seeds have more adapters than slots, and some a model that pools."""
    config = replace(config, enable_lora=rng.random() < 0.25, max_loras=rng.randint(1, 2), pools=rng.random() < 0.1)
    adapters = [None, *(Adapter(ModelSource(""), digest, 1) for digest in ("1", "2", FLAKY_ADAPTER))]
    for client in clients:
        for index, request in enumerate(client.requests):
            if config.pools:
                tokens = request.tokens + [0] * rng.choice([0, 0, config.max_model_len - request.prompt_len])
                task = pooling_task(whole=len(tokens) <= config.max_num_batched_tokens and not request.task.chunked)
                request = Request(
                    request.id, tokens, len(tokens), 0, request.sampling, [], request.cache_salt, task=task
                )
            adapter = rng.choice(adapters) if config.enable_lora else None
            client.requests[index] = replace(request, task=replace(request.task, adapter=adapter))
    return replace(config, speculation=None) if config.pools else config, clients


def _poisoned(rng: Random, request: Request, world_size: int) -> tuple[Request, Poison]:
    """Make a request that must compute a chosen position: no stop comes before it, and no cache holds it."""
    position = rng.randrange(request.prompt_len + request.max_tokens - 1)
    tokens = list(request.tokens)
    if position < len(tokens):
        tokens[position] = VOCAB_SIZE + request.sampling.seed
    poison = Poison(rng.choice(get_args(PoisonKind)), position, rng.choice([None, rng.randrange(world_size)]))
    return replace(request, tokens=tokens, stop_token_ids=[]), poison
