from google.protobuf import timestamp_pb2 as _timestamp_pb2
from tensorsift.v1 import ops_pb2 as _ops_pb2
from tensorsift.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COLUMN_KIND_UNSPECIFIED: _ClassVar[ColumnKind]
    COLUMN_KIND_NUMBER: _ClassVar[ColumnKind]
    COLUMN_KIND_TIMESTAMP: _ClassVar[ColumnKind]
    COLUMN_KIND_STRING: _ClassVar[ColumnKind]
    COLUMN_KIND_LIST: _ClassVar[ColumnKind]
    COLUMN_KIND_INTEGER_LIST: _ClassVar[ColumnKind]
    COLUMN_KIND_STRING_LIST: _ClassVar[ColumnKind]

class TimeUnit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIME_UNIT_UNSPECIFIED: _ClassVar[TimeUnit]
    TIME_UNIT_DAY: _ClassVar[TimeUnit]
    TIME_UNIT_MICROSECOND: _ClassVar[TimeUnit]
    TIME_UNIT_NANOSECOND: _ClassVar[TimeUnit]
COLUMN_KIND_UNSPECIFIED: ColumnKind
COLUMN_KIND_NUMBER: ColumnKind
COLUMN_KIND_TIMESTAMP: ColumnKind
COLUMN_KIND_STRING: ColumnKind
COLUMN_KIND_LIST: ColumnKind
COLUMN_KIND_INTEGER_LIST: ColumnKind
COLUMN_KIND_STRING_LIST: ColumnKind
TIME_UNIT_UNSPECIFIED: TimeUnit
TIME_UNIT_DAY: TimeUnit
TIME_UNIT_MICROSECOND: TimeUnit
TIME_UNIT_NANOSECOND: TimeUnit

class Column(_message.Message):
    __slots__ = ("name", "kind", "tensor", "strings", "lengths", "nulls", "time_unit", "time_zone", "text")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    NULLS_FIELD_NUMBER: _ClassVar[int]
    TIME_UNIT_FIELD_NUMBER: _ClassVar[int]
    TIME_ZONE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: ColumnKind
    tensor: _tensor_pb2.Tensor
    strings: _containers.RepeatedScalarFieldContainer[str]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    nulls: _containers.RepeatedScalarFieldContainer[bool]
    time_unit: TimeUnit
    time_zone: str
    text: bytes
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[ColumnKind, str]] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., strings: _Optional[_Iterable[str]] = ..., lengths: _Optional[_Iterable[int]] = ..., nulls: _Optional[_Iterable[bool]] = ..., time_unit: _Optional[_Union[TimeUnit, str]] = ..., time_zone: _Optional[str] = ..., text: _Optional[bytes] = ...) -> None: ...

class ColumnInfo(_message.Message):
    __slots__ = ("name", "kind", "dtype", "shape", "time_unit", "time_zone", "tensor")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TIME_UNIT_FIELD_NUMBER: _ClassVar[int]
    TIME_ZONE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: ColumnKind
    dtype: _tensor_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    time_unit: TimeUnit
    time_zone: str
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[ColumnKind, str]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., time_unit: _Optional[_Union[TimeUnit, str]] = ..., time_zone: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("name", "key", "columns", "rows", "stored_bytes", "device")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    columns: _containers.RepeatedCompositeFieldContainer[ColumnInfo]
    rows: int
    stored_bytes: int
    device: str
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[ColumnInfo, _Mapping]]] = ..., rows: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...

class Param(_message.Message):
    __slots__ = ("int_value", "uint_value", "float_value", "bool_value", "string_value", "time_value", "list_value")
    INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    UINT_VALUE_FIELD_NUMBER: _ClassVar[int]
    FLOAT_VALUE_FIELD_NUMBER: _ClassVar[int]
    BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
    TIME_VALUE_FIELD_NUMBER: _ClassVar[int]
    LIST_VALUE_FIELD_NUMBER: _ClassVar[int]
    int_value: int
    uint_value: int
    float_value: float
    bool_value: bool
    string_value: str
    time_value: _timestamp_pb2.Timestamp
    list_value: Column
    def __init__(self, int_value: _Optional[int] = ..., uint_value: _Optional[int] = ..., float_value: _Optional[float] = ..., bool_value: bool = ..., string_value: _Optional[str] = ..., time_value: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., list_value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...

class ColumnNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("table", "key", "columns", "sharded", "device", "request_id")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SHARDED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    table: str
    key: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    sharded: bool
    device: str
    request_id: str
    def __init__(self, table: _Optional[str] = ..., key: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., sharded: bool = ..., device: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class CreateTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableInfo
    def __init__(self, table: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class GetTableRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class GetTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableInfo
    def __init__(self, table: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class ListTablesRequest(_message.Message):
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

class ListTablesResponse(_message.Message):
    __slots__ = ("tables", "next_page_token")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[str]
    next_page_token: str
    def __init__(self, tables: _Optional[_Iterable[str]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ("table", "request_id")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    table: str
    request_id: str
    def __init__(self, table: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class DropTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UpsertRowsRequest(_message.Message):
    __slots__ = ("table", "columns", "request_id")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    table: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    request_id: str
    def __init__(self, table: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpsertRowsResponse(_message.Message):
    __slots__ = ("inserted", "updated")
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    inserted: int
    updated: int
    def __init__(self, inserted: _Optional[int] = ..., updated: _Optional[int] = ...) -> None: ...

class WriteStreamRequest(_message.Message):
    __slots__ = ("create", "upsert", "total_rows", "columns")
    CREATE_FIELD_NUMBER: _ClassVar[int]
    UPSERT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    create: CreateTableRequest
    upsert: UpsertRowsRequest
    total_rows: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    def __init__(self, create: _Optional[_Union[CreateTableRequest, _Mapping]] = ..., upsert: _Optional[_Union[UpsertRowsRequest, _Mapping]] = ..., total_rows: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ...) -> None: ...

class WriteStreamResponse(_message.Message):
    __slots__ = ("create", "upsert")
    CREATE_FIELD_NUMBER: _ClassVar[int]
    UPSERT_FIELD_NUMBER: _ClassVar[int]
    create: CreateTableResponse
    upsert: UpsertRowsResponse
    def __init__(self, create: _Optional[_Union[CreateTableResponse, _Mapping]] = ..., upsert: _Optional[_Union[UpsertRowsResponse, _Mapping]] = ...) -> None: ...

class DeleteRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "where", "params", "request_id")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Param
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Param, _Mapping]] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: Column
    where: str
    params: _containers.MessageMap[str, Param]
    request_id: str
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Union[Column, _Mapping]] = ..., where: _Optional[str] = ..., params: _Optional[_Mapping[str, Param]] = ..., request_id: _Optional[str] = ...) -> None: ...

class DeleteRowsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class GetRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "columns", "readable")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: Column
    columns: ColumnNames
    readable: bool
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Union[Column, _Mapping]] = ..., columns: _Optional[_Union[ColumnNames, _Mapping]] = ..., readable: bool = ...) -> None: ...

class GetRowsResponse(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ...) -> None: ...

class ListRowsRequest(_message.Message):
    __slots__ = ("table", "where", "params", "columns", "limit", "offset", "readable")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Param
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Param, _Mapping]] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    where: str
    params: _containers.MessageMap[str, Param]
    columns: ColumnNames
    limit: int
    offset: int
    readable: bool
    def __init__(self, table: _Optional[str] = ..., where: _Optional[str] = ..., params: _Optional[_Mapping[str, Param]] = ..., columns: _Optional[_Union[ColumnNames, _Mapping]] = ..., limit: _Optional[int] = ..., offset: _Optional[int] = ..., readable: bool = ...) -> None: ...

class ListRowsResponse(_message.Message):
    __slots__ = ("columns", "total")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    total: int
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., total: _Optional[int] = ...) -> None: ...

class CountRowsRequest(_message.Message):
    __slots__ = ("table", "where", "params")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Param
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Param, _Mapping]] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    table: str
    where: str
    params: _containers.MessageMap[str, Param]
    def __init__(self, table: _Optional[str] = ..., where: _Optional[str] = ..., params: _Optional[_Mapping[str, Param]] = ...) -> None: ...

class CountRowsResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class SearchRowsRequest(_message.Message):
    __slots__ = ("table", "query", "k", "column", "metric", "columns", "where", "boost", "params", "exclude", "group_by", "offset", "readable")
    class ParamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Param
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Param, _Mapping]] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    BOOST_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    query: _tensor_pb2.Tensor
    k: int
    column: str
    metric: _ops_pb2.Metric
    columns: ColumnNames
    where: str
    boost: str
    params: _containers.MessageMap[str, Param]
    exclude: Column
    group_by: str
    offset: int
    readable: bool
    def __init__(self, table: _Optional[str] = ..., query: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., k: _Optional[int] = ..., column: _Optional[str] = ..., metric: _Optional[_Union[_ops_pb2.Metric, str]] = ..., columns: _Optional[_Union[ColumnNames, _Mapping]] = ..., where: _Optional[str] = ..., boost: _Optional[str] = ..., params: _Optional[_Mapping[str, Param]] = ..., exclude: _Optional[_Union[Column, _Mapping]] = ..., group_by: _Optional[str] = ..., offset: _Optional[int] = ..., readable: bool = ...) -> None: ...

class SearchRowsResponse(_message.Message):
    __slots__ = ("columns", "scores", "counts")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    scores: _tensor_pb2.Tensor
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., scores: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...
