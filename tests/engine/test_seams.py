"""The rules that keep the engine closed, and the kinds of work that a task can ask for."""

import ast
import inspect
import re

from lockstep.cluster.controller import controller
from lockstep.cluster.engine import scheduler
from lockstep.cluster.engine.engine import Engine
from lockstep.cluster.protocol.task import Task
from lockstep.cluster.router.placement import prefix_keys
from tests.engine.rig import Rig, request
from tests.simulator import controller as simulated_controller


def engine_members_used_by(module):
    nodes = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.Attribute)]
    return {node.attr for node in nodes if ast.unparse(node.value) == "self.engine"}


def test_the_controller_and_the_simulator_drive_the_engine_through_the_same_methods():
    public = {name for name in vars(Engine) if not name.startswith("_")}
    assert engine_members_used_by(controller) == engine_members_used_by(simulated_controller) == public


def test_the_scheduler_names_no_feature_and_no_kind_of_cache():
    assert re.findall("(?i)grammar|mask|draft|specul|window|paged|rope", inspect.getsource(scheduler)) == []


def test_a_tasks_cache_key_parts_prefixes_in_the_cache_and_in_the_router():
    rig, prompt = Rig(), range(40)
    tasks = [Task(), Task(), Task(cache_key=b"a"), Task(cache_key=b"a"), Task(cache_key=b"b")]
    requests = [request(number, prompt, task=task) for number, task in enumerate(tasks, 1)]
    assert [rig.run_alone(each) for each in requests] == [0, 36, 0, 36, 0]
    keys = [prefix_keys(each) for each in requests]
    assert [keys.index(each) for each in keys] == [0, 0, 2, 2, 4]


def test_a_task_outside_the_prefix_cache_neither_reads_nor_fills_it():
    rig, prompt, uncached = Rig(), range(40), Task(prefix_cached=False)
    requests = [request(number, prompt, task=task) for number, task in enumerate([uncached, Task(), uncached], 1)]
    assert [rig.run_alone(each) for each in requests] == [0, 0, 0]
    assert prefix_keys(requests[0]) == []


def test_a_prefill_that_cannot_be_chunked_runs_whole_or_is_refused():
    rig, whole = Rig(max_num_batched_tokens=16, prompt_tokens_beside_streams=2), Task(chunked=False)
    decode, fits, too_long = request(1, 2, 8), request(2, 12, task=whole), request(3, 20, task=whole)
    rig.add(decode)
    rig.step()
    rig.add(fits, too_long)
    rig.run()
    rig.assert_answered(decode, fits)
    assert next(step["2"] for step in rig.steps if "2" in step) == range(12)
    assert "--max-num-batched-tokens" in rig.error(3).message
