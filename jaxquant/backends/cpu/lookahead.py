"""Prefetches the next product's weight while no product is running.

Generating a token is memory-bound, yet memory is idle between products, while XLA runs a norm or
sets up a call. A model reads its weights in the same order for every token. So each product
`announce`s its arrays, a table remembers which array followed which, and an idle thread follows
that chain.

Only prefetch hints are issued, which cannot fault. So a wrong guess, a freed array or a race
between two models costs a little time, and can change no result.
"""

from jaxquant.backends.cpu.config import KernelConfig
from jaxquant.backends.cpu.ir import I64, Function, IrValue, Pointer, Variable, routine

# In bytes: how far to run ahead (it must fit in L2), and how much to fetch between checks for work.
_WINDOW, _STEP = 2**19, 2**11
_SLOT_BITS, _GOLDEN = 14, 0x9E3779B97F4A7C15
# Offsets in the shared state: the last array announced, and the total bytes announced. The cursor,
# on its own cache line, has the array being fetched, an offset in it, its size, and a byte total.
_LAST, _ANNOUNCED, _CURSOR, _TABLE = 0, 8, 128, 256
_STATE = "chain", f"global [{_TABLE + 16 * 2**_SLOT_BITS} x i8] zeroinitializer, align 128"


def _successor(state: Pointer, address: IrValue) -> Pointer:
    """The slot with the address and the size of the array that came after this one."""
    return state + _TABLE + 16 * ((address * _GOLDEN >> 64 - _SLOT_BITS) & (2**_SLOT_BITS - 1))


@routine
def _note(f: Function) -> None:
    """Notes that `size` bytes from `at` on are about to be read."""
    state, address = f.declare(*_STATE), f.null.distance_to(f.buffer("at"))
    slot = _successor(state, (state + _LAST).load_atomic())
    slot.store_atomic(address)
    (slot + 8).store_atomic(f.size("size"))
    (state + _LAST).store_atomic(address)
    (state + _ANNOUNCED).store_atomic((state + _ANNOUNCED).load_atomic() + f.size("size"))


@routine
def announce(f: Function, form: KernelConfig) -> None:
    """Records the arrays of the first weight entry that a product reads. It runs as one unit."""
    entry = form.entry(f, f.constant(0, I64))
    for p in form.w.parameters:
        size = f.size(f"{p.name}_entry_size") * p.dtype.itemsize
        at = f.buffer(p.name) + entry * f.size(f"{p.name}_entry") * p.dtype.itemsize
        f.call(_note, at=at, size=size)
    size = f.size("rows") * f.size("row_bytes")
    f.call(_note, at=f.buffer("codes") + entry * size, size=size)


@routine
def fetch(f: Function) -> None:
    """Prefetches one more step, or pauses if far enough ahead. One thread calls it at a time."""
    state = f.declare(*_STATE)
    array, done, size, fetched = (Variable(state + (_CURSOR + 8 * i), I64, 0) for i in range(4))
    announced = (state + _ANNOUNCED).load_atomic()
    with f.when(fetched.get() <= announced):  # The products have caught up.
        array.set((state + _LAST).load_atomic())
        done.set(size.get())
        fetched.set(announced)
    with f.when(done.get() >= size.get()):
        slot = _successor(state, array.get())
        array.set(slot.load_atomic())
        size.set((slot + 8).load_atomic())
        done.set(f.constant(0, I64))
    count = (size.get() - done.get()).min(announced + _WINDOW - fetched.get()).min(_STEP)
    start = (array.get() + done.get()).address()
    for line in f.loop(count, 64):
        (start + line).prefetch(2)
    with f.when(count <= 0):
        f.isa.pause(f)
    done.set(done.get() + count.max(0))
    fetched.set(fetched.get() + count.max(0))
