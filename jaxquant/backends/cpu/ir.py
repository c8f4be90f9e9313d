"""Writing LLVM IR with Python's operators.

A *routine* is one function, compiled once and shared by every kernel that calls it. Formats and
types are fixed in it, and sizes are not. Its arguments are the names that it asks for. A caller
may give some, and asks its own caller for the rest.

    >>> from jaxquant.backends.cpu.isa import NEON
    >>> @routine
    ... def double(f):
    ...     data = f.buffer("data")
    ...     for i in f.loop(f.size("count")):
    ...         (data + 4 * i).store(2 * (data + 4 * i).load(F32))
    >>> list(double(NEON).arguments)
    ['data', 'count']
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, I8, U8, I16, U16, I32, U32, I64, F32, F64, POINTER = map(np.dtype, "?bBhHiIqfdO")
_FLOATS = {F32: "float", F64: "double"}
_NAMES = _FLOATS | {BOOL: "i1", POINTER: "ptr"}


def type_of(dtype: np.dtype | None, lanes: int = 0) -> str:
    """LLVM's name for a type. Floats that it has no arithmetic for are carried as integers."""
    element = "void" if dtype is None else _NAMES.get(dtype) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _literal(value: Any, dtype: np.dtype) -> str:
    if dtype in _FLOATS:
        return f"0x{np.array(value, dtype).astype(F64).view(np.uint64):016X}"
    if dtype.kind not in "biu":
        value = np.array(value, dtype).view(f"u{dtype.itemsize}")
    return str(int(value) % 256**dtype.itemsize)


def _binary(integer: str, real: str = "", unsigned: str = "", swap: bool = False) -> Any:
    """An operator, from the instructions that do its work for each kind of number."""

    def operator(self: "IrValue", other: Any) -> "IrValue":
        a, b = self.paired(other)[:: -1 if swap else 1]
        name = real if a.dtype in _FLOATS else (a.dtype.kind != "i" and unsigned) or integer
        return a.f.emit(f"{name} {a}, {b.text}", BOOL if "cmp" in name else a.dtype, a.lanes)

    return operator


class IrValue:
    """A scalar (0 lanes) or a vector. Numbers and scalars broadcast against vectors."""

    __slots__ = ("dtype", "f", "lanes", "text")

    def __init__(self, f: "Function", text: str, dtype: np.dtype, lanes: int = 0) -> None:
        self.f, self.text, self.dtype, self.lanes = f, text, dtype, lanes

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known yet. Use Function.when or where.")

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type as the names of intrinsics spell it."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype in _FLOATS else type_of(self.dtype)
        return f"v{self.lanes}{element}" if self.lanes else element

    def paired(self, other: Any) -> tuple["IrValue", "IrValue"]:
        if not isinstance(other, IrValue):
            return self, self.f.constant(other, self.dtype, self.lanes)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    __add__ = __radd__ = _binary("add", "fadd")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __truediv__ = _binary("", "fdiv")
    # Only sizes and indices are divided, and they are never negative.
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr", unsigned="lshr")
    __lt__, __le__, __gt__, __ge__ = (
        _binary(f"icmp s{n}", f"fcmp o{n}", f"icmp u{n}") for n in ("lt", "le", "gt", "ge")
    )
    equals, differs = _binary("icmp eq", "fcmp oeq"), _binary("icmp ne", "fcmp une")

    def apply(self, intrinsic: str, *others: Any) -> "IrValue":
        """One of LLVM's elementwise intrinsics, such as "fabs"."""
        lanes = max(getattr(x, "lanes", 0) for x in (self, *others))
        first = self.splat(lanes)
        rest = [first.paired(x)[1] for x in others]
        return self.f.extern(f"llvm.{intrinsic}.{first.suffix}", self.dtype, lanes, first, *rest)

    def min(self, other: Any) -> "IrValue":
        return self.apply({"f": "minimum", "i": "smin"}.get(self.dtype.kind, "umin"), other)

    def max(self, other: Any) -> "IrValue":
        return self.apply({"f": "maximum", "i": "smax"}.get(self.dtype.kind, "umax"), other)

    def fma(self, factor: Any, addend: Any) -> "IrValue":
        return self.apply("fma", factor, addend)

    def reduce(self, operation: str) -> "IrValue":
        """Combines integer lanes by "add", "or", "smax" and so on."""
        return self.f.extern(f"llvm.vector.reduce.{operation}.{self.suffix}", self.dtype, 0, self)

    def where(self, yes: "IrValue", no: Any) -> "IrValue":
        yes, no = yes.splat(max(self.lanes, yes.lanes)).paired(no)
        return self.f.emit(f"select {self}, {yes}, {no}", yes.dtype, yes.lanes)

    def splat(self, lanes: int) -> "IrValue":
        if self.lanes == lanes:
            return self
        assert not self.lanes, f"{self.lanes} lanes meet {lanes}"
        one = f"insertelement {type_of(self.dtype, 1)} poison, {self}, i32 0"
        return self.f.emit(one, self.dtype, 1).shuffle([0] * lanes)

    def shuffle(self, order: Iterable[int], other: "IrValue | None" = None) -> "IrValue":
        """Picks lanes, numbering those of `other` after its own."""
        mask = self.f.constant(list(order), I32)
        second = f"{self.type} poison" if other is None else other
        return self.f.emit(f"shufflevector {self}, {second}, {mask}", self.dtype, mask.lanes)

    def lane(self, index: int) -> "IrValue":
        return self.f.emit(f"extractelement {self}, i32 {index}", self.dtype)

    def view(self, dtype: np.dtype) -> "IrValue":
        """Reinterprets the bits as another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_of(dtype, lanes) == self.type:
            return IrValue(self.f, self.text, dtype, lanes)
        return self.f.emit(f"bitcast {self} to {type_of(dtype, lanes)}", dtype, lanes)

    def cast(self, dtype: np.dtype) -> "IrValue":
        """Converts between integers, float32 and float64. A float must fit its integer."""
        old, new, wider = self.dtype.kind, dtype.kind, dtype.itemsize > self.dtype.itemsize
        if type_of(dtype) == type_of(self.dtype):
            return self.view(dtype)
        if new == "b":
            return self.differs(0)
        if old == new == "f":
            name = "fpext" if wider else "fptrunc"
        elif old == "f":
            name = "fptoui" if new == "u" else "fptosi"
        elif new == "f":
            name = "sitofp" if old == "i" else "uitofp"
        else:
            name = "trunc" if not wider and old != "b" else "sext" if old == "i" else "zext"
        result = self.f.emit(f"{name} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)
        return result.frozen() if name.startswith("fpto") else result

    def address(self) -> "Pointer":
        """Converts this integer to a pointer."""
        return self.f.emit(f"inttoptr {self} to ptr", POINTER)

    def frozen(self) -> "IrValue":
        """LLVM's `freeze`: undefined lanes get arbitrary values, and cannot poison others."""
        return self.f.emit(f"freeze {self}", self.dtype, self.lanes)


class Pointer(IrValue):
    """An address. Adding to it counts bytes."""

    def __add__(self, offset: Any) -> "Pointer":
        return self.f.emit(f"getelementptr i8, {self}, {self.f.integer(offset)}", POINTER)

    def distance_to(self, end: "Pointer") -> IrValue:
        first, last = (self.f.emit(f"ptrtoint {p} to i64", I64) for p in (self, end))
        return last - first

    def aligned(self, size: int) -> "Pointer":
        """Rounds this address up to a multiple of `size`, a power of two."""
        return self + (self.distance_to(self.f.null) & (size - 1))

    def call(self, *args: IrValue, dtype: np.dtype | None = None, lanes: int = 0) -> Any:
        """Calls the function at this address, whose result is of this type if it has one."""
        text = f"call {type_of(dtype, lanes)} {self.text}({', '.join(map(str, args))})"
        return self.f.line(text) if dtype is None else self.f.emit(text, dtype, lanes)

    def load(self, dtype: np.dtype, lanes: int = 0) -> Any:
        return self.f.emit(f"load {type_of(dtype, lanes)}, {self}, align 1", dtype, lanes)

    def store(self, value: IrValue) -> None:
        self.f.line(f"store {value}, {self}, align 1")

    def load_first(self, count: IrValue, dtype: np.dtype, lanes: int) -> IrValue:
        """Loads the first `count` lanes of a vector, and sets any others to 0."""
        f, zeros = self.f, self.f.constant(0, np.dtype(f"u{dtype.itemsize}"), lanes)
        result = f.variable(zeros)
        with f.when(count >= lanes):
            result.set(self.load(zeros.dtype, lanes))
        with f.when(count < lanes):
            name, mask = f"llvm.masked.load.{zeros.suffix}.p0", f.first_lanes(count, lanes)
            result.set(f.extern(name, zeros.dtype, lanes, self, mask, zeros))
        return result.get().view(dtype)

    def store_first(self, count: IrValue, value: IrValue) -> None:
        f = self.f
        with f.when(count >= value.lanes):
            self.store(value)
        with f.when((count < value.lanes) & (count > 0)):
            mask = f.first_lanes(count, value.lanes)
            f.extern(f"llvm.masked.store.{value.suffix}.p0", None, 0, value, self, mask)

    def load_atomic(self) -> IrValue:
        """Loads an int64 that other threads may write, with acquire ordering."""
        return self.f.emit(f"load atomic i64, {self} acquire, align 8", I64)

    def store_atomic(self, value: IrValue | int) -> None:
        self.f.line(f"store atomic {self.f.integer(value)}, {self} release, align 8")

    def update_atomic(self, operation: str, value: IrValue | int) -> IrValue:
        """Applies "add", "xchg" and so on. Returns what was there before."""
        operands = f"{self}, {self.f.integer(value)}"
        return self.f.emit(f"atomicrmw {operation} {operands} acq_rel, align 8", I64)

    def prefetch(self, level: int = 1) -> None:
        """Prefetches this address into that level of the cache. It cannot fault."""
        options = (self.f.constant(n, I32) for n in (0, 4 - level, 1))
        self.f.extern("llvm.prefetch.p0", None, 0, self, *options)


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A value that loops and branches may change. The optimizer keeps it in a register."""

    slot: Pointer
    dtype: np.dtype
    lanes: int

    def get(self) -> Any:
        return self.slot.load(self.dtype, self.lanes)

    def set(self, value: IrValue) -> None:
        self.slot.store(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Routine:
    """One finished function. Its name hashes its text, its callees and its instruction set."""

    name: str
    text: str
    declarations: dict[str, str]
    arguments: dict[str, np.dtype]
    callees: tuple["Routine", ...]
    isa: Any

    def with_callees(self) -> list["Routine"]:
        """This routine and all that it calls, each once, with callees before their callers."""
        found = {r.name: r for callee in self.callees for r in callee.with_callees()}
        return [*found.values(), self]


class Function:
    """The routine being written, for the instruction set `isa`."""

    def __init__(self, isa: Any) -> None:
        self.isa, self.lanes, self.null = isa, isa.lanes, Pointer(self, "null", POINTER)
        self.arguments: dict[str, IrValue] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, str] = {}
        self._callees: dict[str, Routine] = {}

    def line(self, text: str) -> None:
        self._body.append(text)

    def emit(self, text: str, dtype: np.dtype, lanes: int = 0) -> Any:
        name = f"%v{len(self._body)}"
        self._body.append(f"{name} = {text}")
        return (Pointer if dtype == POINTER else IrValue)(self, name, dtype, lanes)

    def _argument(self, name: str, dtype: np.dtype) -> Any:
        kind = Pointer if dtype == POINTER else IrValue
        return self.arguments.setdefault(name, kind(self, f"%a{len(self.arguments)}", dtype))

    def size(self, name: str) -> IrValue:
        return self._argument(name, I64)

    def buffer(self, name: str) -> Pointer:
        return self._argument(name, POINTER)

    def constant(self, value: Any, dtype: np.dtype, lanes: int = 0) -> IrValue:
        """A constant: one number for every lane, or a list with a number for each."""
        element = type_of(dtype)
        if isinstance(value, Sequence):
            items = ", ".join(f"{element} {_literal(x, dtype)}" for x in value)
            return IrValue(self, f"<{items}>", dtype, len(value))
        text = _literal(value, dtype)
        return IrValue(self, f"splat ({element} {text})" if lanes else text, dtype, lanes)

    def integer(self, x: IrValue | int) -> IrValue:
        """A Python integer as an int64, and any other value as it is."""
        return x if isinstance(x, IrValue) else self.constant(x, I64)

    def first_lanes(self, count: IrValue, lanes: int) -> IrValue:
        return self.constant(range(lanes), I32) < count.max(0).min(lanes).cast(I32)

    def declare(self, kind: str, definition: str) -> Pointer:
        """Declares a global. Routines that declare the same one share it."""
        name = f"@jaxquant_{kind}_{_hash(definition)}"
        self._declarations[name] = f"{name} = weak {definition}"
        return Pointer(self, name, POINTER)

    def _function(self, name: str, result: str, types: Iterable[str]) -> Pointer:
        self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return Pointer(self, f"@{name}", POINTER)

    def local(self, size: int) -> Pointer:
        """Allocates `size` bytes on the stack."""
        name = f"%s{len(self._entry)}"
        self._entry.append(f"{name} = alloca [{size} x i8], align 64")
        return Pointer(self, name, POINTER)

    def variable(self, value: IrValue) -> Variable:
        name = f"%s{len(self._entry)}"
        self._entry.append(f"{name} = alloca {value.type}")
        variable = Variable(Pointer(self, name, POINTER), value.dtype, value.lanes)
        variable.set(value)
        return variable

    def extern(self, name: str, dtype: np.dtype | None, lanes: int, *args: IrValue) -> Any:
        """Calls an intrinsic or a function of another module."""
        function = self._function(name, type_of(dtype, lanes), [a.type for a in args])
        return function.call(*args, dtype=dtype, lanes=lanes)

    def copy(self, to: Pointer, source: Pointer, size: IrValue) -> None:
        self.extern("llvm.memcpy.p0.p0.i64", None, 0, to, source, size, self.constant(0, BOOL))

    def address_of(self, callee: Routine) -> Pointer:
        self._callees[callee.name] = callee
        return self._function(callee.name, "void", map(type_of, callee.arguments.values()))

    def call(
        self, writer: Callable[..., Routine], *static: Any, of: str = "", **given: Any
    ) -> None:
        """Calls a routine. Arguments that are not given are this one's, with the prefix `of`."""
        callee = writer(self.isa, *static)
        args = (
            given[name] if name in given else self._argument(of + name, dtype)
            for name, dtype in callee.arguments.items()
        )
        self.address_of(callee).call(*map(self.integer, args))

    @contextlib.contextmanager
    def when(self, condition: IrValue, rarely: bool = False) -> Iterator[None]:
        label = f"b{len(self._body)}"
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' * rarely
        self.line(f"br {condition}, label %{label}.then, label %{label}.end{odds}\n{label}.then:")
        yield
        self.line(f"br label %{label}.end\n{label}.end:")

    def repeat(self, condition: Callable[[], IrValue]) -> Iterator[None]:
        """Emits a `while` loop. Iterate over this with `for`, whose body is emitted once."""
        label = f"b{len(self._body)}"
        self.line(f"br label %{label}\n{label}:")
        self.line(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.line(f"br label %{label}\n{label}.end:")

    def loop(self, stop: Any, step: Any = 1, start: Any = 0) -> Iterator[IrValue]:
        """Emits a loop over a range. Iterate over this with `for`, whose body is emitted once."""
        index = self.variable(self.integer(start))
        for _ in self.repeat(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def whole_vectors(self, count: IrValue) -> Iterator[IrValue]:
        """Loops over `count >= lanes` items by vectors. The last may overlap the one before."""
        for first in self.loop(count, self.lanes):
            yield first.min(count - self.lanes)

    def finished(self, kind: str, result: IrValue | None = None) -> Routine:
        signature = ", ".join(map(str, self.arguments.values()))
        returned, result_text = ("void", "void") if result is None else (result.type, result)
        head = f"define {returned} @ROUTINE({signature}) noinline nounwind {self.isa.attributes} {{"
        text = "\n".join([head, *self._entry, *self._body, f"ret {result_text}\n}}"])
        name = f"jaxquant_{kind}_{_hash(f'{self.isa}{text}')}"
        types = {key: value.dtype for key, value in self.arguments.items()}
        text, callees = text.replace("@ROUTINE", f"@{name}"), tuple(self._callees.values())
        return Routine(name, text, self._declarations, types, callees, self.isa)


def routine(write: Callable[..., IrValue | None]) -> Callable[..., Routine]:
    """Turns `write(f, *static)` into a cached function of an instruction set and `static`."""

    @functools.cache
    def writer(isa: Any, *static: Any) -> Routine:
        f = Function(isa)
        return f.finished(write.__name__.strip("_"), write(f, *static))

    return writer
