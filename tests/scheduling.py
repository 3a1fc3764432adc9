"""How `make test` shares the files among its three workers, so that two cores are busy from start to end.

Two workers take the servers on Ray, which often wait. The third starts with files that only compute. A third server
at once would starve the others. Short files come last, so that the workers finish together.
"""

from xdist.scheduler import LoadFileScheduling

_FIRST_LANE = ("test_cluster.py", "test_nodes.py", "test_installed.py", "test_two_hosts.py")
"""About half of the time of `tests/end_to_end`."""
_ORDER = ("end_to_end/", "workers/backends/cuda/", "benchmarks/", "workers/", "controller/", "offline/", "engine/")


def place_in_order(item):
    folders = (f"tests/{folder}" for folder in _ORDER)
    return next((place for place, folder in enumerate(folders) if item.nodeid.startswith(folder)), len(_ORDER))


class TwoLanes(LoadFileScheduling):
    def _split_scope(self, nodeid):
        path = super()._split_scope(nodeid)
        folder, _, name = path.rpartition("/")
        return f"lane {name in _FIRST_LANE}" if folder == "tests/end_to_end" else path
