"""The dtype table, with each dtype's name in NumPy, TensorFlow, XLA, DLPack, PyTorch and JAX.

Importing ml_dtypes takes several times as long as importing tensorferry, so its dtypes join the tables that are
keyed by NumPy dtype on first use. After a miss in those tables, call `from_numpy`.
"""

import functools
import importlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tensorferry.errors import Unsupported
from tensorferry.values.text import format_abridged

type Category = Literal["bool", "int", "uint", "float", "complex", "string", "opaque"]

# TensorFlow's resource and variant dtypes, which have no `DType`.
DT_RESOURCE = 20
DT_VARIANT = 21

# In our own formats, a dtype that TensorFlow lacks is this plus its XLA number. TensorFlow uses 1 to 133.
_XLA_ONLY_CODES = 200
# The code of every dtype that neither has. The nest format describes such a dtype in JSON.
DESCRIBED_CODE = 302


_OPAQUE_IN_JAX = ("int1", "uint1", "float6_e2m3fn", "float6_e3m2fn")
_CPP_NAMES = {"float16": "half", "float32": "float", "float64": "double"}


@dataclass(slots=True, eq=False, repr=False)
class DType:
    """One dtype. Named dtypes are singletons, so compare them with `is`."""

    name: str  # NumPy's or ml_dtypes' name, else TensorFlow's; PyTorch, JAX and TensorFlow use the same
    kind: Category
    bits: int  # of a value: the sub-byte types still take a byte each; 0 for strings
    tf_enum: int = 0  # 0 where TensorFlow lacks it
    tf_field: str = ""  # the typed field of TensorProto
    xla_enum: int = 0  # 0 where XLA lacks it; a quantized type has its plain integer's
    xla_name: str = ""
    dlpack_code: int | None = None
    in_torch: bool = False
    numpy: np.dtype[Any] = field(init=False)
    plain: np.dtype[Any] = field(init=False)  # `numpy`, but the bare integer for a quantized or PyTorch-only type
    itemsize: int = field(init=False)  # 0 for strings
    code: int = field(init=False)  # its number in our own formats: `tf_enum` where there is one
    quantized: bool = field(init=False)  # whether it is one of TensorFlow's five quantized integers
    in_jax: bool = field(init=False)
    in_numpy: bool = field(init=False)  # whether it is one of NumPy's own

    def __post_init__(self) -> None:
        self.itemsize = (self.bits + 7) // 8
        self.code = self.tf_enum or (_XLA_ONLY_CODES + self.xla_enum if self.xla_enum else DESCRIBED_CODE)
        self.quantized = self.name.startswith("q")
        self.in_jax = not (self.quantized or self.kind in ("string", "opaque")) or self.name in _OPAQUE_IN_JAX
        self.in_numpy = self.kind != "opaque" and self.bits >= 8 and not self.name.startswith(("bfloat", "float8", "q"))

    @property
    def tf_name(self) -> str:
        """The name that TensorFlow's C++ prints, such as "float" or "half"."""
        return _CPP_NAMES.get(self.name, self.name)

    @property
    def xla_field(self) -> str:
        """The field of LiteralProto."""
        return f"{self.xla_name}s"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("numpy", "plain"):
                _bind_ml_dtypes()
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return self.name


# The dtypes that TensorFlow or XLA has:
# name, kind, bits, TensorFlow's number and typed field, XLA's number and name, DLPack's code, in PyTorch
ALL = (
    DType("bool", "bool", 8, 10, "bool_val", 1, "pred", 6, True),
    DType("int2", "int", 2, 31, "int_val", 26, "s2", None, True),
    DType("int4", "int", 4, 29, "int_val", 21, "s4", None, True),
    DType("int8", "int", 8, 6, "int_val", 2, "s8", 0, True),
    DType("int16", "int", 16, 5, "int_val", 3, "s16", 0, True),
    DType("int32", "int", 32, 3, "int_val", 4, "s32", 0, True),
    DType("int64", "int", 64, 9, "int64_val", 5, "s64", 0, True),
    DType("uint2", "uint", 2, 32, "int_val", 27, "u2", None, True),
    DType("uint4", "uint", 4, 30, "int_val", 22, "u4", None, True),
    DType("uint8", "uint", 8, 4, "int_val", 6, "u8", 1, True),
    DType("uint16", "uint", 16, 17, "int_val", 7, "u16", 1, True),
    DType("uint32", "uint", 32, 22, "uint32_val", 8, "u32", 1, True),
    DType("uint64", "uint", 64, 23, "uint64_val", 9, "u64", 1, True),
    DType("float4_e2m1fn", "float", 4, 33, "float8_val", 32, "f4e2m1fn", None, False),
    DType("float8_e3m4", "float", 8, 0, "", 29, "f8e3m4", 7, False),
    DType("float8_e4m3", "float", 8, 0, "", 28, "f8e4m3", 8, False),
    DType("float8_e4m3b11fnuz", "float", 8, 27, "float8_val", 23, "f8e4m3b11fnuz", 9, False),
    DType("float8_e4m3fn", "float", 8, 25, "float8_val", 20, "f8e4m3fn", 10, True),
    DType("float8_e4m3fnuz", "float", 8, 26, "float8_val", 25, "f8e4m3fnuz", 11, True),
    DType("float8_e5m2", "float", 8, 24, "float8_val", 19, "f8e5m2", 12, True),
    DType("float8_e5m2fnuz", "float", 8, 28, "float8_val", 24, "f8e5m2fnuz", 13, True),
    DType("float8_e8m0fnu", "float", 8, 0, "", 33, "f8e8m0fnu", 14, True),
    DType("bfloat16", "float", 16, 14, "half_val", 16, "bf16", 4, True),
    DType("float16", "float", 16, 19, "half_val", 10, "f16", 2, True),
    DType("float32", "float", 32, 1, "float_val", 11, "f32", 2, True),
    DType("float64", "float", 64, 2, "double_val", 12, "f64", 2, True),
    DType("complex64", "complex", 64, 8, "scomplex_val", 15, "c64", 5, True),
    DType("complex128", "complex", 128, 18, "dcomplex_val", 18, "c128", 5, True),
    DType("qint8", "int", 8, 11, "int_val", 2, "s8", None, True),
    DType("qint16", "int", 16, 15, "int_val", 3, "s16", None, False),
    DType("qint32", "int", 32, 13, "int_val", 4, "s32", None, True),
    DType("quint8", "uint", 8, 12, "int_val", 6, "u8", None, True),
    DType("quint16", "uint", 16, 16, "int_val", 7, "u16", None, False),
    DType("string", "string", 0, 7, "string_val", 0, "", None, False),
)


class _NumpyTable(dict[np.dtype[Any], DType]):
    def __missing__(self, dtype: np.dtype[Any]) -> DType:
        return from_numpy(dtype)


# Opaque dtypes are moved bit for bit, and never cast. In NumPy, one that only PyTorch has is a record of one integer.
_TORCH_ONLY = (
    *(DType(f"{sign}int{bits}", "opaque", bits, in_torch=True) for sign in ("", "u") for bits in (3, 5, 6, 7)),
    DType("float4_e2m1fn_x2", "opaque", 8, in_torch=True),
    *(DType(name, "opaque", 8, in_torch=True) for name in ("bits1x8", "bits2x4", "bits4x2", "bits8")),
    DType("bits16", "opaque", 16, in_torch=True),
)
OPAQUE = (
    *_TORCH_ONLY,
    *(DType(name, "opaque", 1, in_torch=True) for name in ("int1", "uint1")),
    *(DType(name, "opaque", 6) for name in ("float6_e2m3fn", "float6_e3m2fn")),
    DType("float8_e5m3fnu", "opaque", 8, in_torch=True),
    *(DType(name, "opaque", 32, in_torch=True) for name in ("complex32", "bcomplex32")),
)

BY_NAME = {dtype.name: dtype for dtype in (*ALL, *OPAQUE)}
# Holds the named dtypes. Indexing it with any other calls `from_numpy`.
BY_NUMPY = _NumpyTable()
BY_CODE = {dtype.code: dtype for dtype in ALL}
BY_TF_ENUM = {dtype.tf_enum: dtype for dtype in ALL if dtype.tf_enum}
BY_XLA_ENUM = {dtype.xla_enum: dtype for dtype in ALL if dtype.xla_enum and not dtype.quantized}
BY_DLPACK = {(dtype.dlpack_code, dtype.bits): dtype for dtype in ALL if dtype.dlpack_code is not None}
# `BY_NUMPY` without strings: an array whose dtype is a key here needs no normalizing.
FIXED_WIDTH: dict[np.dtype[Any], DType] = {}

STRING = BY_NAME["string"]
_RECORDS = {*_TORCH_ONLY, *(dtype for dtype in ALL if dtype.quantized)}
_FROM_ML_DTYPES = [dtype for dtype in BY_NAME.values() if not (dtype.in_numpy or dtype in _RECORDS or dtype is STRING)]

# NumPy's `dtype.kind` for the arrays that are string tensors: objects, bytes, text and variable-width text.
STRING_KINDS = "OSUT"

# Keys of `dtype.metadata` that only record how h5py or xarray stores the elements in a file, and add no meaning.
_STORAGE_METADATA_KEYS = frozenset({"h5py_encoding", "h5py_opaque", "vlen", "element_type"})


def _bind(dtype_info: DType, scalar_type: Any) -> None:
    plain = np.dtype(scalar_type)
    dtype = np.dtype([(dtype_info.name, plain)]) if dtype_info in _RECORDS else plain
    # Update the tables first: another thread may use `dtype_info.numpy` as soon as it is set.
    BY_NUMPY[dtype] = dtype_info
    if dtype_info.itemsize:
        FIXED_WIDTH[dtype] = dtype_info
    dtype_info.plain, dtype_info.numpy = plain, dtype


def _bind_ml_dtypes() -> None:
    ml_dtypes = importlib.import_module("ml_dtypes")
    for dtype_info in _FROM_ML_DTYPES:
        _bind(dtype_info, getattr(ml_dtypes, dtype_info.name))


for _dtype_info in ALL:
    if _dtype_info not in _FROM_ML_DTYPES:
        _bind(_dtype_info, object if _dtype_info is STRING else _dtype_info.name.removeprefix("q"))
for _dtype_info in _TORCH_ONLY:
    _bind(_dtype_info, f"u{_dtype_info.itemsize}")


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The `DType` of a NumPy dtype. Numbers may have either byte order, and string dtypes give `STRING`."""
    if dtype in BY_NUMPY:
        return BY_NUMPY[dtype]
    if dtype.kind in STRING_KINDS:
        return STRING
    if dtype.type.__module__ == "ml_dtypes":
        _bind_ml_dtypes()
    return BY_NUMPY.get(dtype.newbyteorder("=")) or _make_numpy_only(dtype)


@functools.lru_cache(maxsize=256)
def _make_numpy_only(dtype: np.dtype[Any]) -> DType:
    """An opaque `DType` for datetimes, time deltas, records, raw bytes and long doubles."""
    if dtype.hasobject:
        raise Unsupported(f"dtype {dtype} has fields of Python objects; pass each field as its own array")
    if dtype.char not in "MmVgG" or dtype.isbuiltin == 2 or dtype.subdtype or not dtype.itemsize:
        raise Unsupported(f"dtype {dtype} is not a tensor dtype")
    dtype_info = DType(str(dtype), "opaque", dtype.itemsize * 8)
    # Equal dtypes share this result, whatever their metadata.
    dtype_info.plain = dtype_info.numpy = np.lib.format.drop_metadata(dtype)
    return dtype_info


def check_metadata(dtype: np.dtype[Any]) -> None:
    """Refuse a dtype that has metadata, such as enum labels or a unit, on itself or on a field.

    Metadata affects neither equality nor the hash, so call this before any lookup by dtype.
    """
    if dtype.metadata and not _STORAGE_METADATA_KEYS.issuperset(dtype.metadata):
        raise Unsupported(
            f"dtype {dtype} would lose its metadata {format_abridged(dict(dtype.metadata))}; send that separately, "
            "and pass `array.view(np.lib.format.drop_metadata(array.dtype))`"
        )
    if dtype.subdtype:
        check_metadata(dtype.base)
    for name in dtype.names or ():
        check_metadata(dtype[name])


def resolve(dtype: Any) -> DType:
    """The `DType` for a name, a Python type, or a NumPy, PyTorch, TensorFlow or JAX dtype."""
    if isinstance(dtype, DType):
        return dtype
    library = type(dtype).__module__.partition(".")[0]
    if library == "torch":
        dtype = str(dtype).removeprefix("torch.")
    elif library == "tensorflow":
        dtype = getattr(dtype, "name", None)
    if isinstance(dtype, str) and dtype in BY_NAME:
        return BY_NAME[dtype]
    if dtype is None:  # NumPy would take it for float64
        raise Unsupported("None is not a dtype")
    try:
        return from_numpy(np.dtype(dtype))
    except TypeError, ValueError, SyntaxError:
        raise Unsupported(f"{dtype!r:.80} is not a tensor dtype; these are: {', '.join(BY_NAME)}") from None
