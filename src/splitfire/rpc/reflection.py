"""gRPC's server reflection, as both `grpc.reflection.v1` and `v1alpha`.

grpcio-reflection has only the older one. The two differ in nothing but their package, so one servicer answers both.
"""

from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection, reflection_pb2

SERVICE_NAMES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def add_reflection(server: grpc.aio.Server, service_names: Sequence[str]) -> None:
    """Adds both versions of reflection to a server. They list themselves and the services with these full names."""
    _describe_v1()
    library: Any = reflection
    handler = grpc.stream_stream_rpc_method_handler(
        library.aio.ReflectionServicer((*service_names, *SERVICE_NAMES)).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": handler}) for name in SERVICE_NAMES]
    )


def _describe_v1() -> None:
    """Adds v1's descriptors to the default pool, since tools ask for those of every service that is listed."""
    pool = descriptor_pool.Default()
    try:
        pool.FindServiceByName(SERVICE_NAMES[0])
    except KeyError:
        file = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
        file.name, file.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
        file.ClearField("options")  # they name v1alpha's packages in other languages, and mark it as deprecated
        for field in (field for message in file.message_type for field in message.field if field.type_name):
            field.type_name = field.type_name.replace(".v1alpha.", ".v1.")
        for method in file.service[0].method:
            method.input_type = method.input_type.replace(".v1alpha.", ".v1.")
            method.output_type = method.output_type.replace(".v1alpha.", ".v1.")
        pool.Add(file)
