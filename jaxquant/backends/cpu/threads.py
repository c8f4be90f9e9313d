"""Shares a kernel's units of work among the threads of XLA's own pool.

The caller posts its work on a *board*, and starts on it. Helpers from the pool join if they come
in time. The caller waits only for those that did join, so a busy pool cannot block it.

Waking a thread takes longer than a small product. So a helper that runs out of work watches the
boards for a short while before it returns to the pool.
"""

from collections.abc import Iterator

from jaxquant.backends.cpu import ffi
from jaxquant.backends.cpu.ir import I32, I64, POINTER, Function, IrValue, Pointer, routine

# Calls beyond this many at once run on their own thread alone.
_BOARDS, _BOARD_BYTES = 16, 128
# `_MEMBERS` counts the helpers at work, plus `_OPEN` while more may join.
_TAKEN, _MEMBERS, _NEXT, _SEATED, _UNITS, _SEATS, _WORK, _FRAME = range(0, 64, 8)
_OPEN = 1 << 32
# About a tenth of a millisecond of pauses.
_PATIENCE = 4096
# The count of helpers follows the boards.
_HELPERS = _BOARDS * _BOARD_BYTES


def _read(at: Pointer) -> IrValue:
    return at.f.emit(f"load atomic i64, {at} acquire, align 8", I64)


def _write(at: Pointer, value: IrValue | int) -> None:
    text = value if isinstance(value, IrValue) else f"i64 {value}"
    at.f.line(f"store atomic {text}, {at} release, align 8")


def _update(at: Pointer, operation: str, value: IrValue | int) -> IrValue:
    """Returns what was there before."""
    text = value if isinstance(value, IrValue) else f"i64 {value}"
    return at.f.emit(f"atomicrmw {operation} {at}, {text} acq_rel, align 8", I64)


def _run(work: Pointer, frame: Pointer, start: IrValue, stop: IrValue, seat: IrValue) -> None:
    work.f.line(f"call void {work.text}({frame}, {start}, {stop}, {seat})")


def _take_units(board: Pointer, seat: IrValue) -> None:
    """Long runs of units stream best, and short ones at the end finish together."""
    f, units, seats = board.f, _read(board + _UNITS), _read(board + _SEATS)
    for _ in f.repeat(lambda: _read(board + _NEXT) < units):
        count = ((units - _read(board + _NEXT)).max(0) // (2 * seats)).max(1)
        start = _update(board + _NEXT, "add", count)
        with f.when(start < units):
            work, frame = ((board + at).load(POINTER) for at in (_WORK, _FRAME))
            _run(work, frame, start, (start + count).min(units), seat)


def _boards(state: Pointer) -> Iterator[Pointer]:
    for at in state.f.loop(_HELPERS, _BOARD_BYTES):
        yield state + at


@routine
def _helper(f: Function) -> None:
    state, idle = f.buffer("state"), f.variable(f.constant(0, I64))
    for _ in f.repeat(lambda: idle.get() < _PATIENCE):
        idle.set(idle.get() + 1)
        f.isa.pause(f)
        for board in _boards(state):
            with f.when(_read(board + _MEMBERS) >= _OPEN):
                wanted = _read(board + _SEATED) < _read(board + _SEATS)
                with f.when(wanted & (_read(board + _NEXT) < _read(board + _UNITS))):
                    # Once it is counted on an open board, the caller's buffers stay alive.
                    with f.when(_update(board + _MEMBERS, "add", 1) >= _OPEN):
                        seat = _update(board + _SEATED, "add", 1)
                        with f.when(seat < _read(board + _SEATS)):
                            _take_units(board, seat)
                            idle.set(f.constant(0, I64))
                    _update(board + _MEMBERS, "sub", 1)
    _update(state + _HELPERS, "sub", 1)


def _succeeds(frame: Pointer, name: str, **fields: Pointer) -> IrValue:
    error, f = ffi.call_api(frame, name, **fields), frame.f
    none = Pointer(f, "null", POINTER)
    with f.when(error.differs(none)):
        ffi.call_api(frame, "Error_Destroy", error=error)
    return error.equals(none)


def _summon(frame: Pointer, state: Pointer, seats: IrValue) -> None:
    """Asks the pool for as many helpers as are missing. There may be no pool."""
    f = frame.f
    with f.when(_read(state + _HELPERS) < seats - 1):
        threads = f.variable(f.constant(1, I64))
        _succeeds(frame, "ThreadPool_NumThreads", num_threads=threads.slot)
        for _ in f.loop(threads.get().min(seats) - 1 - _read(state + _HELPERS)):
            _update(state + _HELPERS, "add", 1)
            task = f.address_of(_helper(f.isa))
            with f.when(_succeeds(frame, "ThreadPool_Schedule", task=task, data=state) ^ 1):
                _update(state + _HELPERS, "sub", 1)


@routine
def share(f: Function) -> None:
    """Calls `work(frame, start, stop, seat)` over all `units`, on at most `seats` threads.

    No two threads have one seat at a time, so a seat may own some scratch memory.
    """
    frame, work, units, seats = (
        f.buffer("frame"),
        f.buffer("work"),
        f.size("units"),
        f.size("seats"),
    )
    state = f.declare("state", f"internal global [{_HELPERS + 64} x i8] zeroinitializer, align 128")
    zero, found = f.constant(0, I64), f.variable(f.constant(-1, I64))
    with f.when(seats > 1):
        _summon(frame, state, seats)
        for at in f.loop(_HELPERS, _BOARD_BYTES):
            with f.when((found.get() < 0) & (units > 1)):
                found.set(_update(state + at + _TAKEN, "xchg", 1).equals(0).where(at, -1))
    with f.when(found.get() < 0):
        _run(work, frame, zero, units, zero)
    with f.when(found.get() >= 0):
        board = state + found.get()
        posted = {_NEXT: 0, _SEATED: 1, _UNITS: units, _SEATS: seats, _WORK: work, _FRAME: frame}
        for offset, value in posted.items():
            _write(board + offset, value)  # type: ignore[arg-type]
        _update(board + _MEMBERS, "add", _OPEN)
        _take_units(board, zero)
        _update(board + _MEMBERS, "sub", _OPEN)
        waited = f.variable(zero)
        for _ in f.repeat(lambda: _read(board + _MEMBERS) > 0):
            f.isa.pause(f)
            waited.set(waited.get() + 1)
            with f.when(waited.get() > _PATIENCE):  # The helper may be waiting for this core.
                f.extern("sched_yield", I32, 0)
        _write(board + _TAKEN, 0)
