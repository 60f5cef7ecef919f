from tensorsift.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reduce(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCE_UNSPECIFIED: _ClassVar[Reduce]
    REDUCE_ADD: _ClassVar[Reduce]
    REDUCE_MIN: _ClassVar[Reduce]
    REDUCE_MAX: _ClassVar[Reduce]

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_UNSPECIFIED: _ClassVar[Pooling]
    POOLING_SUM: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]
    POOLING_MAX: _ClassVar[Pooling]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_UNSPECIFIED: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
    METRIC_L2: _ClassVar[Metric]

class Relation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RELATION_UNSPECIFIED: _ClassVar[Relation]
    RELATION_LESS: _ClassVar[Relation]
    RELATION_LESS_EQUAL: _ClassVar[Relation]
    RELATION_GREATER: _ClassVar[Relation]
    RELATION_GREATER_EQUAL: _ClassVar[Relation]
    RELATION_EQUAL: _ClassVar[Relation]
    RELATION_NOT_EQUAL: _ClassVar[Relation]

class BinaryFunction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BINARY_FUNCTION_UNSPECIFIED: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_ADD: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_SUBTRACT: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_MULTIPLY: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_DIVIDE: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_MINIMUM: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_MAXIMUM: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_AND: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_OR: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_XOR: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_SHIFT_LEFT: _ClassVar[BinaryFunction]
    BINARY_FUNCTION_SHIFT_RIGHT: _ClassVar[BinaryFunction]

class UnaryFunction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNARY_FUNCTION_UNSPECIFIED: _ClassVar[UnaryFunction]
    UNARY_FUNCTION_NEGATE: _ClassVar[UnaryFunction]
    UNARY_FUNCTION_INVERT: _ClassVar[UnaryFunction]
    UNARY_FUNCTION_SQRT: _ClassVar[UnaryFunction]
    UNARY_FUNCTION_EXP: _ClassVar[UnaryFunction]
    UNARY_FUNCTION_LOG: _ClassVar[UnaryFunction]

class ReductionFunction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCTION_FUNCTION_UNSPECIFIED: _ClassVar[ReductionFunction]
    REDUCTION_FUNCTION_SUM: _ClassVar[ReductionFunction]
    REDUCTION_FUNCTION_MIN: _ClassVar[ReductionFunction]
    REDUCTION_FUNCTION_MAX: _ClassVar[ReductionFunction]
    REDUCTION_FUNCTION_ANY: _ClassVar[ReductionFunction]
    REDUCTION_FUNCTION_ALL: _ClassVar[ReductionFunction]
REDUCE_UNSPECIFIED: Reduce
REDUCE_ADD: Reduce
REDUCE_MIN: Reduce
REDUCE_MAX: Reduce
POOLING_UNSPECIFIED: Pooling
POOLING_SUM: Pooling
POOLING_MEAN: Pooling
POOLING_MAX: Pooling
METRIC_UNSPECIFIED: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric
METRIC_L2: Metric
RELATION_UNSPECIFIED: Relation
RELATION_LESS: Relation
RELATION_LESS_EQUAL: Relation
RELATION_GREATER: Relation
RELATION_GREATER_EQUAL: Relation
RELATION_EQUAL: Relation
RELATION_NOT_EQUAL: Relation
BINARY_FUNCTION_UNSPECIFIED: BinaryFunction
BINARY_FUNCTION_ADD: BinaryFunction
BINARY_FUNCTION_SUBTRACT: BinaryFunction
BINARY_FUNCTION_MULTIPLY: BinaryFunction
BINARY_FUNCTION_DIVIDE: BinaryFunction
BINARY_FUNCTION_MINIMUM: BinaryFunction
BINARY_FUNCTION_MAXIMUM: BinaryFunction
BINARY_FUNCTION_AND: BinaryFunction
BINARY_FUNCTION_OR: BinaryFunction
BINARY_FUNCTION_XOR: BinaryFunction
BINARY_FUNCTION_SHIFT_LEFT: BinaryFunction
BINARY_FUNCTION_SHIFT_RIGHT: BinaryFunction
UNARY_FUNCTION_UNSPECIFIED: UnaryFunction
UNARY_FUNCTION_NEGATE: UnaryFunction
UNARY_FUNCTION_INVERT: UnaryFunction
UNARY_FUNCTION_SQRT: UnaryFunction
UNARY_FUNCTION_EXP: UnaryFunction
UNARY_FUNCTION_LOG: UnaryFunction
REDUCTION_FUNCTION_UNSPECIFIED: ReductionFunction
REDUCTION_FUNCTION_SUM: ReductionFunction
REDUCTION_FUNCTION_MIN: ReductionFunction
REDUCTION_FUNCTION_MAX: ReductionFunction
REDUCTION_FUNCTION_ANY: ReductionFunction
REDUCTION_FUNCTION_ALL: ReductionFunction

class Operand(_message.Message):
    __slots__ = ("tensor", "stored", "value")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    stored: str
    value: str
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., stored: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("op", "outputs")
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    op: Op
    outputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, op: _Optional[_Union[Op, _Mapping]] = ..., outputs: _Optional[_Iterable[str]] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("cond_take", "topk", "nonzero", "where", "where_grad", "gather", "gather_nd", "gather_elements", "scatter", "scatter_nd", "scatter_elements", "embedding_bag", "score", "compare", "isclose", "logical_and", "logical_or", "logical_not", "abs", "cast", "reshape", "transpose", "slice", "concat", "full", "binary", "unary", "reduction", "cumsum", "size", "arange", "index_of", "isin", "gather_ragged")
    COND_TAKE_FIELD_NUMBER: _ClassVar[int]
    TOPK_FIELD_NUMBER: _ClassVar[int]
    NONZERO_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    WHERE_GRAD_FIELD_NUMBER: _ClassVar[int]
    GATHER_FIELD_NUMBER: _ClassVar[int]
    GATHER_ND_FIELD_NUMBER: _ClassVar[int]
    GATHER_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    SCATTER_FIELD_NUMBER: _ClassVar[int]
    SCATTER_ND_FIELD_NUMBER: _ClassVar[int]
    SCATTER_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_BAG_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    ISCLOSE_FIELD_NUMBER: _ClassVar[int]
    LOGICAL_AND_FIELD_NUMBER: _ClassVar[int]
    LOGICAL_OR_FIELD_NUMBER: _ClassVar[int]
    LOGICAL_NOT_FIELD_NUMBER: _ClassVar[int]
    ABS_FIELD_NUMBER: _ClassVar[int]
    CAST_FIELD_NUMBER: _ClassVar[int]
    RESHAPE_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    CONCAT_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    UNARY_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    CUMSUM_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ARANGE_FIELD_NUMBER: _ClassVar[int]
    INDEX_OF_FIELD_NUMBER: _ClassVar[int]
    ISIN_FIELD_NUMBER: _ClassVar[int]
    GATHER_RAGGED_FIELD_NUMBER: _ClassVar[int]
    cond_take: CondTake
    topk: TopK
    nonzero: NonZero
    where: Where
    where_grad: WhereGrad
    gather: Gather
    gather_nd: GatherNd
    gather_elements: GatherElements
    scatter: Scatter
    scatter_nd: ScatterNd
    scatter_elements: ScatterElements
    embedding_bag: EmbeddingBag
    score: Score
    compare: Compare
    isclose: IsClose
    logical_and: LogicalAnd
    logical_or: LogicalOr
    logical_not: LogicalNot
    abs: Abs
    cast: Cast
    reshape: Reshape
    transpose: Transpose
    slice: Slice
    concat: Concat
    full: Full
    binary: Binary
    unary: Unary
    reduction: Reduction
    cumsum: CumSum
    size: Size
    arange: Arange
    index_of: IndexOf
    isin: IsIn
    gather_ragged: GatherRagged
    def __init__(self, cond_take: _Optional[_Union[CondTake, _Mapping]] = ..., topk: _Optional[_Union[TopK, _Mapping]] = ..., nonzero: _Optional[_Union[NonZero, _Mapping]] = ..., where: _Optional[_Union[Where, _Mapping]] = ..., where_grad: _Optional[_Union[WhereGrad, _Mapping]] = ..., gather: _Optional[_Union[Gather, _Mapping]] = ..., gather_nd: _Optional[_Union[GatherNd, _Mapping]] = ..., gather_elements: _Optional[_Union[GatherElements, _Mapping]] = ..., scatter: _Optional[_Union[Scatter, _Mapping]] = ..., scatter_nd: _Optional[_Union[ScatterNd, _Mapping]] = ..., scatter_elements: _Optional[_Union[ScatterElements, _Mapping]] = ..., embedding_bag: _Optional[_Union[EmbeddingBag, _Mapping]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., compare: _Optional[_Union[Compare, _Mapping]] = ..., isclose: _Optional[_Union[IsClose, _Mapping]] = ..., logical_and: _Optional[_Union[LogicalAnd, _Mapping]] = ..., logical_or: _Optional[_Union[LogicalOr, _Mapping]] = ..., logical_not: _Optional[_Union[LogicalNot, _Mapping]] = ..., abs: _Optional[_Union[Abs, _Mapping]] = ..., cast: _Optional[_Union[Cast, _Mapping]] = ..., reshape: _Optional[_Union[Reshape, _Mapping]] = ..., transpose: _Optional[_Union[Transpose, _Mapping]] = ..., slice: _Optional[_Union[Slice, _Mapping]] = ..., concat: _Optional[_Union[Concat, _Mapping]] = ..., full: _Optional[_Union[Full, _Mapping]] = ..., binary: _Optional[_Union[Binary, _Mapping]] = ..., unary: _Optional[_Union[Unary, _Mapping]] = ..., reduction: _Optional[_Union[Reduction, _Mapping]] = ..., cumsum: _Optional[_Union[CumSum, _Mapping]] = ..., size: _Optional[_Union[Size, _Mapping]] = ..., arange: _Optional[_Union[Arange, _Mapping]] = ..., index_of: _Optional[_Union[IndexOf, _Mapping]] = ..., isin: _Optional[_Union[IsIn, _Mapping]] = ..., gather_ragged: _Optional[_Union[GatherRagged, _Mapping]] = ...) -> None: ...

class CondTake(_message.Message):
    __slots__ = ("x", "mask", "index_dtype")
    X_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    INDEX_DTYPE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    mask: Operand
    index_dtype: _tensor_pb2.DType
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., mask: _Optional[_Union[Operand, _Mapping]] = ..., index_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class TopK(_message.Message):
    __slots__ = ("x", "k", "k_from", "axis", "axis_from", "smallest", "mask", "index_dtype", "exclude")
    X_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    K_FROM_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FROM_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    INDEX_DTYPE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    k: int
    k_from: Operand
    axis: int
    axis_from: Operand
    smallest: bool
    mask: Operand
    index_dtype: _tensor_pb2.DType
    exclude: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., k: _Optional[int] = ..., k_from: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ..., axis_from: _Optional[_Union[Operand, _Mapping]] = ..., smallest: bool = ..., mask: _Optional[_Union[Operand, _Mapping]] = ..., index_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., exclude: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class NonZero(_message.Message):
    __slots__ = ("x", "tolerance", "index_dtype")
    X_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    INDEX_DTYPE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    tolerance: float
    index_dtype: _tensor_pb2.DType
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., tolerance: _Optional[float] = ..., index_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class Where(_message.Message):
    __slots__ = ("condition", "x", "y")
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    condition: Operand
    x: Operand
    y: Operand
    def __init__(self, condition: _Optional[_Union[Operand, _Mapping]] = ..., x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("extents",)
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    extents: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, extents: _Optional[_Iterable[int]] = ...) -> None: ...

class WhereGrad(_message.Message):
    __slots__ = ("condition", "grad", "x_shape", "x_like", "y_shape", "y_like")
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    GRAD_FIELD_NUMBER: _ClassVar[int]
    X_SHAPE_FIELD_NUMBER: _ClassVar[int]
    X_LIKE_FIELD_NUMBER: _ClassVar[int]
    Y_SHAPE_FIELD_NUMBER: _ClassVar[int]
    Y_LIKE_FIELD_NUMBER: _ClassVar[int]
    condition: Operand
    grad: Operand
    x_shape: Shape
    x_like: Operand
    y_shape: Shape
    y_like: Operand
    def __init__(self, condition: _Optional[_Union[Operand, _Mapping]] = ..., grad: _Optional[_Union[Operand, _Mapping]] = ..., x_shape: _Optional[_Union[Shape, _Mapping]] = ..., x_like: _Optional[_Union[Operand, _Mapping]] = ..., y_shape: _Optional[_Union[Shape, _Mapping]] = ..., y_like: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class Gather(_message.Message):
    __slots__ = ("x", "indices", "axis", "axis_from", "fill", "max_mask_rank")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FROM_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    MAX_MASK_RANK_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    axis: int
    axis_from: Operand
    fill: Operand
    max_mask_rank: int
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ..., axis_from: _Optional[_Union[Operand, _Mapping]] = ..., fill: _Optional[_Union[Operand, _Mapping]] = ..., max_mask_rank: _Optional[int] = ...) -> None: ...

class GatherNd(_message.Message):
    __slots__ = ("x", "indices", "batch_dims")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    BATCH_DIMS_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    batch_dims: int
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., batch_dims: _Optional[int] = ...) -> None: ...

class GatherElements(_message.Message):
    __slots__ = ("x", "indices", "axis")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    axis: int
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ...) -> None: ...

class Scatter(_message.Message):
    __slots__ = ("x", "indices", "updates", "axis", "reduce")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    updates: Operand
    axis: int
    reduce: Reduce
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., updates: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ..., reduce: _Optional[_Union[Reduce, str]] = ...) -> None: ...

class ScatterNd(_message.Message):
    __slots__ = ("x", "indices", "updates", "reduce")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    updates: Operand
    reduce: Reduce
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., updates: _Optional[_Union[Operand, _Mapping]] = ..., reduce: _Optional[_Union[Reduce, str]] = ...) -> None: ...

class ScatterElements(_message.Message):
    __slots__ = ("x", "indices", "updates", "axis", "reduce")
    X_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    indices: Operand
    updates: Operand
    axis: int
    reduce: Reduce
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., updates: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ..., reduce: _Optional[_Union[Reduce, str]] = ...) -> None: ...

class EmbeddingBag(_message.Message):
    __slots__ = ("table", "indices", "offsets", "mode", "weights", "padding_idx")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PADDING_IDX_FIELD_NUMBER: _ClassVar[int]
    table: Operand
    indices: Operand
    offsets: Operand
    mode: Pooling
    weights: Operand
    padding_idx: int
    def __init__(self, table: _Optional[_Union[Operand, _Mapping]] = ..., indices: _Optional[_Union[Operand, _Mapping]] = ..., offsets: _Optional[_Union[Operand, _Mapping]] = ..., mode: _Optional[_Union[Pooling, str]] = ..., weights: _Optional[_Union[Operand, _Mapping]] = ..., padding_idx: _Optional[int] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("table", "queries", "metric")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    table: Operand
    queries: Operand
    metric: Metric
    def __init__(self, table: _Optional[_Union[Operand, _Mapping]] = ..., queries: _Optional[_Union[Operand, _Mapping]] = ..., metric: _Optional[_Union[Metric, str]] = ...) -> None: ...

class Compare(_message.Message):
    __slots__ = ("x", "y", "relation")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    y: Operand
    relation: Relation
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ..., relation: _Optional[_Union[Relation, str]] = ...) -> None: ...

class IsClose(_message.Message):
    __slots__ = ("x", "y", "tolerance")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    y: Operand
    tolerance: float
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ..., tolerance: _Optional[float] = ...) -> None: ...

class LogicalAnd(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    y: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class LogicalOr(_message.Message):
    __slots__ = ("x", "y")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    y: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class LogicalNot(_message.Message):
    __slots__ = ("x",)
    X_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class Abs(_message.Message):
    __slots__ = ("x",)
    X_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class Cast(_message.Message):
    __slots__ = ("x", "dtype")
    X_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    dtype: _tensor_pb2.DType
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class Reshape(_message.Message):
    __slots__ = ("x", "shape")
    X_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Transpose(_message.Message):
    __slots__ = ("x", "axes")
    X_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("start", "stop", "step", "start_from", "stop_from")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    START_FROM_FIELD_NUMBER: _ClassVar[int]
    STOP_FROM_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    start_from: int
    stop_from: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ..., start_from: _Optional[int] = ..., stop_from: _Optional[int] = ...) -> None: ...

class Subscript(_message.Message):
    __slots__ = ("index", "range", "new_axis", "ellipsis")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    NEW_AXIS_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
    index: int
    range: Range
    new_axis: bool
    ellipsis: bool
    def __init__(self, index: _Optional[int] = ..., range: _Optional[_Union[Range, _Mapping]] = ..., new_axis: bool = ..., ellipsis: bool = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("x", "subscripts", "bounds")
    X_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIPTS_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    subscripts: _containers.RepeatedCompositeFieldContainer[Subscript]
    bounds: _containers.RepeatedCompositeFieldContainer[Operand]
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., subscripts: _Optional[_Iterable[_Union[Subscript, _Mapping]]] = ..., bounds: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ...) -> None: ...

class Concat(_message.Message):
    __slots__ = ("values", "axis")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[Operand]
    axis: int
    def __init__(self, values: _Optional[_Iterable[_Union[Operand, _Mapping]]] = ..., axis: _Optional[int] = ...) -> None: ...

class Full(_message.Message):
    __slots__ = ("shape", "value", "dtype")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    value: Operand
    dtype: _tensor_pb2.DType
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., value: _Optional[_Union[Operand, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class Binary(_message.Message):
    __slots__ = ("x", "y", "function")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    y: Operand
    function: BinaryFunction
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., y: _Optional[_Union[Operand, _Mapping]] = ..., function: _Optional[_Union[BinaryFunction, str]] = ...) -> None: ...

class Unary(_message.Message):
    __slots__ = ("x", "function")
    X_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    function: UnaryFunction
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., function: _Optional[_Union[UnaryFunction, str]] = ...) -> None: ...

class Axes(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Reduction(_message.Message):
    __slots__ = ("x", "function", "over", "keepdims", "dtype")
    X_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    OVER_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    function: ReductionFunction
    over: Axes
    keepdims: bool
    dtype: _tensor_pb2.DType
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., function: _Optional[_Union[ReductionFunction, str]] = ..., over: _Optional[_Union[Axes, _Mapping]] = ..., keepdims: bool = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class CumSum(_message.Message):
    __slots__ = ("x", "axis")
    X_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    axis: int
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("x", "axis")
    X_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    axis: int
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., axis: _Optional[int] = ...) -> None: ...

class Arange(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: Operand
    def __init__(self, count: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class IndexOf(_message.Message):
    __slots__ = ("keys", "wanted")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    keys: Operand
    wanted: Operand
    def __init__(self, keys: _Optional[_Union[Operand, _Mapping]] = ..., wanted: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class IsIn(_message.Message):
    __slots__ = ("x", "values")
    X_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    x: Operand
    values: Operand
    def __init__(self, x: _Optional[_Union[Operand, _Mapping]] = ..., values: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...

class GatherRagged(_message.Message):
    __slots__ = ("values", "starts", "lengths")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    values: Operand
    starts: Operand
    lengths: Operand
    def __init__(self, values: _Optional[_Union[Operand, _Mapping]] = ..., starts: _Optional[_Union[Operand, _Mapping]] = ..., lengths: _Optional[_Union[Operand, _Mapping]] = ...) -> None: ...
