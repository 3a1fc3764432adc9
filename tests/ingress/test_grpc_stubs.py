"""The committed stubs against the `.proto`. Their meaning is compared, as their text changes with the generator."""

import ast
from pathlib import Path
from unittest.mock import Mock

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from lockstep.cluster.ingress.options import Options
from lockstep.v1 import inference_pb2 as pb
from lockstep.v1 import inference_pb2_grpc

ROOT = Path(__file__).parents[2]
PROTO = ROOT / pb.DESCRIPTOR.name
STALE = "generate the stubs again, as docs/grpc.md says"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("proto") / "descriptors"
    assert protoc.main(["protoc", f"-I{ROOT}", f"--descriptor_set_out={path}", str(PROTO)]) == 0
    (file,) = FileDescriptorSet.FromString(path.read_bytes()).file
    for message in file.message_type:
        for each in (message, *message.nested_type):
            for field in each.field:
                field.ClearField("json_name")  # Stubs leave out what follows from the name.
    return file


def test_the_messages_are_those_of_the_proto(compiled):
    assert FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb) == compiled, STALE


def test_the_type_hints_have_every_field(compiled):
    classes = ast.parse(PROTO.with_name("inference_pb2.pyi").read_text()).body
    hinted = {
        each.name: [argument.arg for argument in each.body[-1].args.args[1:]]
        for each in classes
        if isinstance(each, ast.ClassDef)
    }
    assert hinted == {each.name: [field.name for field in each.field] for each in compiled.message_type}, STALE


def test_the_server_registers_every_method(compiled):
    server = Mock()
    inference_pb2_grpc.add_InferenceServicer_to_server(Mock(), server)
    ((handler,),) = server.add_generic_rpc_handlers.call_args.args
    (service,) = compiled.service
    for method in service.method:
        found = handler.service(Mock(method=f"/{compiled.package}.{service.name}/{method.name}"))
        assert found.response_streaming == method.server_streaming, STALE
        assert f".{found.request_deserializer(b'').DESCRIPTOR.full_name}" == method.input_type, STALE


def test_no_stub_demands_a_newer_runtime_than_ray_does():
    text = "".join(path.read_text() for path in PROTO.parent.glob("*_pb2*.py"))
    assert ("runtime_version" in text, "GRPC_GENERATED_VERSION" in text) == (False, False), STALE


@pytest.mark.parametrize("request_type", [pb.GenerateRequest, pb.ChatRequest])
def test_every_option_is_a_field_and_one_whose_default_is_not_zero_is_optional(request_type):
    for name, option in Options.model_fields.items():
        field = request_type.DESCRIPTOR.fields_by_name[name]
        assert field.has_presence or option.default in (0, "", [], {}), name
