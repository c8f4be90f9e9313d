"""A small builder of PTX, NVIDIA's assembly. `ptxas` allocates its registers and schedules it.

>>> p = Ptx()
>>> p("mul.f32", p("mov.b32", 0), 2.0)
'r1'
>>> p.lines
['mov.b32 r0, 0;', 'mul.f32 r1, r0, 0f40000000;']
"""

import jax.numpy as jnp
import numpy as np

# A register's name, a constant, or a vector of registers.
Argument = str | int | float | list[str]
# Registers are named by their type: 32 bits, 64 bits, or a predicate.
_TYPES = {"r": "b32", "d": "b64", "p": "pred"}


def _spelled(x: Argument) -> str:
    if isinstance(x, float):
        return f"0f{np.float32(x).view(np.uint32):08X}"
    return "{" + ",".join(x) + "}" if isinstance(x, list) else str(x)


def twice(value: float) -> int:
    """The bits of a register that holds this bfloat16 value in both halves."""
    return int(np.array(value, jnp.bfloat16).view(np.uint16)) * 0x10001


class Ptx:
    """The body of one kernel. Calling it emits an instruction, and returns its result's name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._counts = dict.fromkeys(_TYPES, 0)

    def register(self, kind: str = "r") -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind] - 1}"

    def emit(self, op: str, *arguments: Argument, when: str | None = None) -> None:
        """An instruction with all its operands, for the threads in which `when` holds."""
        guard = f"@{when} " if when else ""
        self.lines.append(f"{guard}{op} {', '.join(map(_spelled, arguments))};")

    def __call__(self, op: str, *arguments: Argument) -> str:
        kind = "p" if op.startswith("setp") or op.endswith("pred") else "r"
        self.emit(op, result := self.register("d" if ".wide" in op else kind), *arguments)
        return result

    def quotient(self, x: str, divisor: int) -> str:
        """Divides `x < 2**31` by a constant. `ptxas` would emit a long division, even for 2**n."""
        bits = (divisor - 1).bit_length()
        if divisor.bit_count() == 1:
            return self("shr.u32", x, bits)
        return self("shr.u32", self("mul.hi.u32", x, 2 ** (31 + bits) // divisor + 1), bits - 1)

    def remainder(self, x: str, divisor: int) -> str:
        return self("sub.u32", x, self("mul.lo.u32", self.quotient(x, divisor), divisor))

    def paired(self, x: str) -> str:
        """Rounds a float32 to bfloat16, in both halves of a register."""
        return self("cvt.rn.bf16x2.f32", x, x)

    def fma_pairs(self, *operands: str | int) -> str:
        """`a·b + c` for both bfloat16 halves. The instruction takes no constants."""
        return self("fma.rn.bf16x2", *(self("mov.b32", x) for x in operands))

    def both(self, first: str | None, second: str | None) -> str | None:
        """The conjunction of two predicates, where None is true."""
        return self("and.pred", first, second) if first and second else first or second

    def load(self, op: str, address: str, size: int, when: str | None, zero: bool) -> list[str]:
        """Loads `size` aligned bytes. Where `when` is false they are 0 if `zero`, else junk."""
        fresh = (lambda: self("mov.b32", 0)) if when and zero else self.register
        words = [fresh() for _ in range(max(size // 4, 1))]
        kind = f"v{size // 4}.b32" if size > 4 else f"u{8 * size}"
        self.emit(f"{op}.{kind}", words if size > 4 else words[0], f"[{address}]", when=when)
        return words

    def joined(self, parts: list[str], size: int) -> list[str]:
        """Packs the results of consecutive loads of `size` bytes into 32-bit words."""
        while size < 4:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self("mad.lo.u32", high, 256**size, low) for low, high in pairs]
            size *= 2
        return parts

    def text(self) -> str:
        head = [f".reg .{_TYPES[kind]} {kind}<{n + 1}>;" for kind, n in self._counts.items()]
        return "\n".join(["{", *head, *self.lines, "}"])
