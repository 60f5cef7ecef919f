from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from tensorsift.v1 import ops_pb2 as _ops_pb2
from tensorsift.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ApplyRequest(_message.Message):
    __slots__ = ("op", "device", "readable")
    OP_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    op: _ops_pb2.Op
    device: str
    readable: bool
    def __init__(self, op: _Optional[_Union[_ops_pb2.Op, _Mapping]] = ..., device: _Optional[str] = ..., readable: bool = ...) -> None: ...

class ApplyResponse(_message.Message):
    __slots__ = ("outputs", "device")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    device: str
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., device: _Optional[str] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("nodes", "inputs", "outputs", "writes", "device", "request_id", "etags", "deletes", "readable", "describe")
    class EtagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ETAGS_FIELD_NUMBER: _ClassVar[int]
    DELETES_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[_ops_pb2.Node]
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    outputs: _containers.RepeatedCompositeFieldContainer[_ops_pb2.Operand]
    writes: _containers.RepeatedCompositeFieldContainer[Write]
    device: str
    request_id: str
    etags: _containers.ScalarMap[str, str]
    deletes: _containers.RepeatedScalarFieldContainer[str]
    readable: bool
    describe: bool
    def __init__(self, nodes: _Optional[_Iterable[_Union[_ops_pb2.Node, _Mapping]]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_ops_pb2.Operand, _Mapping]]] = ..., writes: _Optional[_Iterable[_Union[Write, _Mapping]]] = ..., device: _Optional[str] = ..., request_id: _Optional[str] = ..., etags: _Optional[_Mapping[str, str]] = ..., deletes: _Optional[_Iterable[str]] = ..., readable: bool = ..., describe: bool = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "tensor", "streamed", "literal")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensor: _tensor_pb2.Tensor
    streamed: bool
    literal: bool
    def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., streamed: bool = ..., literal: bool = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("name", "value", "ttl", "create_only", "sharded", "expire_time")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    CREATE_ONLY_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_TIME_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: _ops_pb2.Operand
    ttl: _duration_pb2.Duration
    create_only: bool
    sharded: bool
    expire_time: _timestamp_pb2.Timestamp
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[_ops_pb2.Operand, _Mapping]] = ..., ttl: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., create_only: bool = ..., sharded: bool = ..., expire_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("outputs", "device", "writes", "etags", "reads", "tensor_count")
    class EtagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    ETAGS_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    device: str
    writes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    etags: _containers.ScalarMap[str, str]
    reads: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    tensor_count: int
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., device: _Optional[str] = ..., writes: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., etags: _Optional[_Mapping[str, str]] = ..., reads: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., tensor_count: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("tensor", "data")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    data: bytes
    def __init__(self, tensor: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class RunStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: RunRequest
    chunk: Chunk
    def __init__(self, header: _Optional[_Union[RunRequest, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class RunStreamResponse(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: RunResponse
    chunk: Chunk
    def __init__(self, header: _Optional[_Union[RunResponse, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class PipelineRequest(_message.Message):
    __slots__ = ("calls", "cancels")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[PipelineCall]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, calls: _Optional[_Iterable[_Union[PipelineCall, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ...) -> None: ...

class PipelineCall(_message.Message):
    __slots__ = ("tag", "program", "request", "inputs", "request_id", "etags", "timeout_micros", "shared")
    class EtagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TAG_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ETAGS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    tag: int
    program: int
    request: RunRequest
    inputs: _containers.RepeatedScalarFieldContainer[bytes]
    request_id: str
    etags: _containers.ScalarMap[str, str]
    timeout_micros: int
    shared: SharedPages
    def __init__(self, tag: _Optional[int] = ..., program: _Optional[int] = ..., request: _Optional[_Union[RunRequest, _Mapping]] = ..., inputs: _Optional[_Iterable[bytes]] = ..., request_id: _Optional[str] = ..., etags: _Optional[_Mapping[str, str]] = ..., timeout_micros: _Optional[int] = ..., shared: _Optional[_Union[SharedPages, _Mapping]] = ...) -> None: ...

class SharedPages(_message.Message):
    __slots__ = ("input_offsets", "output_offset", "output_bytes")
    INPUT_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    input_offsets: _containers.RepeatedScalarFieldContainer[int]
    output_offset: int
    output_bytes: int
    def __init__(self, input_offsets: _Optional[_Iterable[int]] = ..., output_offset: _Optional[int] = ..., output_bytes: _Optional[int] = ...) -> None: ...

class PipelineResponse(_message.Message):
    __slots__ = ("replies", "draining")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[PipelineReply]
    draining: bool
    def __init__(self, replies: _Optional[_Iterable[_Union[PipelineReply, _Mapping]]] = ..., draining: bool = ...) -> None: ...

class PipelineReply(_message.Message):
    __slots__ = ("tag", "response", "error", "output_offsets")
    TAG_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    tag: int
    response: RunResponse
    error: CallError
    output_offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tag: _Optional[int] = ..., response: _Optional[_Union[RunResponse, _Mapping]] = ..., error: _Optional[_Union[CallError, _Mapping]] = ..., output_offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class CallError(_message.Message):
    __slots__ = ("code", "reason", "message", "retry_delay", "output_bytes")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_DELAY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    retry_delay: _duration_pb2.Duration
    output_bytes: int
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ..., retry_delay: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., output_bytes: _Optional[int] = ...) -> None: ...

class LocalHeader(_message.Message):
    __slots__ = ("method", "authorization", "timeout_micros")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    AUTHORIZATION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    method: str
    authorization: str
    timeout_micros: int
    def __init__(self, method: _Optional[str] = ..., authorization: _Optional[str] = ..., timeout_micros: _Optional[int] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: RunRequest
    def __init__(self, run: _Optional[_Union[RunRequest, _Mapping]] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("outputs", "device", "memory_bytes", "text")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorType]
    device: str
    memory_bytes: int
    text: str
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.TensorType, _Mapping]]] = ..., device: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class GetTensorRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class GetTensorResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class ListTensorsRequest(_message.Message):
    __slots__ = ("prefix", "page_size", "page_token", "contains")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    CONTAINS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_size: int
    page_token: str
    contains: str
    def __init__(self, prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., contains: _Optional[str] = ...) -> None: ...

class ListTensorsResponse(_message.Message):
    __slots__ = ("tensors", "next_page_token")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    next_page_token: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "devices", "ops", "durable", "read_only", "grpc_port", "http_port", "calls")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    version: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    ops: _containers.RepeatedScalarFieldContainer[str]
    durable: bool
    read_only: bool
    grpc_port: int
    http_port: int
    calls: CallCounts
    def __init__(self, version: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., ops: _Optional[_Iterable[str]] = ..., durable: bool = ..., read_only: bool = ..., grpc_port: _Optional[int] = ..., http_port: _Optional[int] = ..., calls: _Optional[_Union[CallCounts, _Mapping]] = ...) -> None: ...

class CallCounts(_message.Message):
    __slots__ = ("uptime_seconds", "buckets", "failed")
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    uptime_seconds: float
    buckets: _containers.RepeatedCompositeFieldContainer[LatencyBucket]
    failed: int
    def __init__(self, uptime_seconds: _Optional[float] = ..., buckets: _Optional[_Iterable[_Union[LatencyBucket, _Mapping]]] = ..., failed: _Optional[int] = ...) -> None: ...

class LatencyBucket(_message.Message):
    __slots__ = ("max_seconds", "count")
    MAX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    max_seconds: float
    count: int
    def __init__(self, max_seconds: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ("name", "description", "memory_limit", "memory_used", "fault", "memory_by_use")
    class MemoryByUseEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BY_USE_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    memory_limit: int
    memory_used: int
    fault: str
    memory_by_use: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., memory_limit: _Optional[int] = ..., memory_used: _Optional[int] = ..., fault: _Optional[str] = ..., memory_by_use: _Optional[_Mapping[str, int]] = ...) -> None: ...
