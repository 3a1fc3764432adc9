"""grpcio, as a client of a running server."""

from functools import cached_property, partial

import grpc
import pytest

from lockstep.v1.inference_pb2_grpc import InferenceStub
from tests.server import free_port


class GrpcClient:
    """Picks the port that the server is to be given."""

    def __init__(self, api_key=None):
        self.port = free_port()
        self.metadata = [("authorization", f"Bearer {api_key}")] if api_key else []

    @cached_property
    def channel(self):
        return grpc.insecure_channel(f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)])

    def __getattr__(self, method):
        return partial(getattr(InferenceStub(self.channel), method), metadata=self.metadata, timeout=120)


def code_of(call, *arguments, **options):
    """Return the name of the status that a call fails with, before any reply."""
    with pytest.raises(grpc.RpcError) as caught:
        next(call(*arguments, **options))
    return caught.value.code().name
