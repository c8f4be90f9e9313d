"""The parts of XLA's foreign function interface that the kernels use, from xla/ffi/api/c_api.h.

A struct is declared up to the last field that is needed.
"""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import jax

from jaxquant.backends.base import Declined
from jaxquant.backends.cpu.ir import I32, POINTER, IrValue, Pointer

# Minor versions only append to the structs. XLA is told the newest that both sides know.
MAJOR, NEWEST_MINOR = 0, 6
_WORD, _INT = ctypes.c_uint64, ctypes.c_int32


def _struct(name: str, *words: str, **typed: Any) -> Any:
    fields = [(word, _WORD) for word in words] + list(typed.items())
    return type(f"XLA_FFI_{name}", (ctypes.Structure,), {"_fields_": fields})


_HEAD = "struct_size", "extension_start"
Version = _struct("Api_Version", *_HEAD, major_version=_INT, minor_version=_INT)
Metadata = _struct("Metadata", "struct_size", api_version=Version, traits=_INT)
MetadataExtension = _struct("Metadata_Extension", extension_base=_WORD * 3, metadata=_WORD)
Buffer = _struct("Buffer", *_HEAD, dtype=_INT, data=_WORD)
Array = _struct("Array", dtype=_INT, size=_WORD, data=_WORD)
Args = _struct("Args", *_HEAD, "size", "types", "args")
Rets = _struct("Rets", *_HEAD, "size", "types", "rets")
Attrs = _struct("Attrs", *_HEAD, "size", "types", "names", "attrs")
CallFrame = _struct(
    "CallFrame", *_HEAD, "api", "ctx", stage=_INT, args=Args, rets=Rets, attrs=Attrs
)
Api = _struct(
    "Api",
    *_HEAD,
    api_version=Version,
    internal_api=_WORD,
    XLA_FFI_Error_Create=_WORD,
    _message=_WORD,
    XLA_FFI_Error_Destroy=_WORD,
    _others=_WORD * 8,
    XLA_FFI_ThreadPool_Schedule=_WORD,
    XLA_FFI_ThreadPool_NumThreads=_WORD,
)
CALLS = {
    "Error_Create": _struct("Error_Create_Args", *_HEAD, "message", errc=_INT),
    "Error_Destroy": _struct("Error_Destroy_Args", *_HEAD, "error"),
    "ThreadPool_Schedule": _struct("ThreadPool_Schedule_Args", *_HEAD, "ctx", "task", "data"),
    "ThreadPool_NumThreads": _struct("ThreadPool_NumThreads_Args", *_HEAD, "ctx", "num_threads"),
}


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


@functools.cache
def minor_version() -> int | Declined:
    text = header().read_text(encoding="utf-8") if header().exists() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    if found.get("MAJOR") != str(MAJOR):
        version = ".".join(found.values()) or "unknown"
        return Declined(f"the CPU kernels do not know version {version} of XLA's FFI")
    return min(int(found["MINOR"]), NEWEST_MINOR)


def field(at: Pointer, struct: Any, name: str) -> Pointer:
    return at + getattr(struct, name).offset


def follow(at: Pointer, struct: Any, name: str) -> Pointer:
    """Loads the pointer that a struct's field holds."""
    return field(at, struct, name).load(POINTER)


def tell_version(frame: Pointer) -> IrValue:
    """Answers XLA's query for a handler's FFI version. Returns whether this call was one."""
    f, extension = frame.f, follow(frame, CallFrame, "extension_start")
    with f.when(asks := extension.differs(f.null)):
        metadata = follow(extension, MetadataExtension, "metadata")
        version = field(metadata, Metadata, "api_version")
        for name, number in ("major_version", MAJOR), ("minor_version", minor_version()):
            field(version, Version, name).store(f.constant(number, I32))
        field(metadata, Metadata, "traits").store(f.constant(0, I32))
    return asks


def buffer(frame: Pointer, kind: str, index: IrValue | int) -> Pointer:
    """The data of one of a call's "args" or "rets"."""
    items = follow(field(frame, CallFrame, kind), Args if kind == "args" else Rets, kind)
    return follow((items + 8 * index).load(POINTER), Buffer, "data")


def numbers(frame: Pointer) -> Pointer:
    """The data of a call's one attribute, an array of int64."""
    items = follow(field(frame, CallFrame, "attrs"), Attrs, "attrs")
    return follow(items.load(POINTER), Array, "data")


def call_api(frame: Pointer, name: str, **fields: IrValue) -> Pointer:
    """Calls XLA back, and returns its error, which is null if there is none."""
    f, struct = frame.f, CALLS[name]
    record = f.local(ctypes.sizeof(struct))
    fields |= {"extension_start": f.null}
    if hasattr(struct, "ctx"):
        fields["ctx"] = follow(frame, CallFrame, "ctx")
    f.line(f"store i64 {ctypes.sizeof(struct)}, {record}")
    for key, value in fields.items():
        field(record, struct, key).store(value)
    function = follow(follow(frame, CallFrame, "api"), Api, f"XLA_FFI_{name}")
    return function.call(record, dtype=POINTER)
