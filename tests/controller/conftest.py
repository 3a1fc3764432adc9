import pytest

from lockstep.cluster.protocol.request import Request
from lockstep.workers.loading.hub import pin
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams
from tests import faulty_runner, oracle


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    folder = oracle.save_random_llama(tmp_path_factory.mktemp("llama"))
    return WorkerConfig(pin(str(folder)), max_model_len=256, max_num_seqs=16, runner_cls=faulty_runner.NAME)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(faulty_runner.FLAG_FOLDER, str(folder))
        yield folder


@pytest.fixture(scope="session")
def make_requests():
    """Returns a maker of sampled requests, one for each seed, that are the same each time but for their ids."""
    ids = iter(range(10**9))

    def make(*seeds, prompt_len=12, max_tokens=24):
        return [
            Request(
                str(next(ids)),
                [(seed + 7 * index) % 200 for index in range(prompt_len)],
                prompt_len,
                max_tokens,
                SamplingParams(seed=seed, frequency_penalty=0.3, logprobs=1),
                [],
            )
            for seed in seeds
        ]

    return make
