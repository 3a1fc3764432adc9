"""Two real groups behind any number of ingresses, which reach each group through a relay that a test can break."""

import asyncio
import contextlib
import json
import socket
import threading
from dataclasses import replace

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.cluster.ingress.http.app import create_app
from lockstep.cluster.metrics.store import LocalCountStore
from lockstep.cluster.router.router import Router
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.runtime.embedded import FixedDirectory, embed
from tests.ingress.sentencepiece_style import write_checkpoint
from tests.ingress.serving import wait_until

KEY = "key"
MODEL = 'tiny "model"'
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}


def tiny_server_config(folder):
    write_checkpoint(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SHAPE))
    settings = Settings(
        model=str(folder),
        served_model_name=[MODEL],
        api_key=[KEY],
        load_format="dummy",
        device="cpu",
        tensor_parallel_size=1,
        threads_per_rank=1,
        num_gpu_blocks_override=64,
        runner_cls="tests.faulty_runner:FaultyRunner",
    )
    return configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)


class Relay:
    """Its methods run on the deployment's loop."""

    async def start(self, record):
        self._target, self._writers, self._flowing, self._is_cut = record.endpoint, [], asyncio.Event(), False
        self._flowing.set()
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return replace(record, endpoint=replace(record.endpoint, port=self.server.sockets[0].getsockname()[1]))

    async def freeze(self):
        self._flowing.clear()

    async def cut(self):
        self._is_cut = True
        while self._writers:
            self._writers.pop().close()

    async def mend(self):
        self._is_cut = False
        self._flowing.set()

    async def _serve(self, reader, writer):
        if self._is_cut:
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection(self._target.host, self._target.port)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer), return_exceptions=True)

    async def _copy(self, reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                await self._flowing.wait()
                writer.write(data)


class Scrape:
    def __init__(self, text):
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """Add up the samples of `name` that have `labels`."""
        own = [one for one in self.samples if one.name == f"lockstep:{name}" and labels.items() <= one.labels.items()]
        assert own, f"there is no {name} with {labels}"
        return sum(sample.value for sample in own)


class Ingress:
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=f"http://{self.address}", headers=headers, timeout=60, trust_env=False)

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True} | body)

    def scrape(self):
        return Scrape(self.http.get("/metrics").raise_for_status().text)

    def groups(self):
        return self.http.get("/cluster").json()["groups"]

    def wait_until_ready(self):
        wait_until(lambda: [group["state"] for group in self.groups()] == ["ready", "ready"], 60)


class Deployment(contextlib.ExitStack):
    def start(self, folder):
        self._config, self._loop = tiny_server_config(folder), asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        embedded = self.enter_context(self._entered(embed(self._config, [ProcessLauncher(), ProcessLauncher()])))
        records, self.count_store = embedded.directory.entries, LocalCountStore()
        self.relays = {record.id: Relay() for record in records}
        self._directory = FixedDirectory([self.run(self.relays[record.id].start(record)) for record in records])
        for relay in self.relays.values():
            self.callback(self._loop.call_soon_threadsafe, relay.server.close)
        self.first, self.second = self.enter_context(self.ingress()), self.enter_context(self.ingress())

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextlib.contextmanager
    def ingress(self):
        with socket.create_server(("127.0.0.1", 0)) as listener, self._entered(self._serving(listener)):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ingress = Ingress(listener.getsockname()[1])
            with ingress.http:
                ingress.wait_until_ready()
                yield ingress

    @contextlib.asynccontextmanager
    async def _serving(self, listener):
        router = Router(self._config.router, self._directory, self.count_store)
        router.start()
        server = uvicorn.Server(uvicorn.Config(create_app(self._config.ingress, router), log_level="critical"))
        serving = asyncio.create_task(server.serve([listener]))
        yield
        server.should_exit = True
        await serving
        router.stop()

    @contextlib.contextmanager
    def _entered(self, context):
        value = self.run(context.__aenter__())
        try:
            yield value
        finally:
            self.run(context.__aexit__(None, None, None))
