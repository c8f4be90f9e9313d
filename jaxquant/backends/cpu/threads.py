"""Shares a kernel's units of work among the threads of XLA's own pool.

The caller posts its work on a *board*, and starts on it. Helpers from the pool join if they come
in time. The caller waits only for those that did join, so a busy pool cannot block it.

Waking a thread takes longer than a small product. So a helper that runs out of work watches the
boards for a short while before it returns to the pool, and meanwhile fetches the next weights.
"""

from jaxquant.backends.cpu import ffi, lookahead
from jaxquant.backends.cpu.ir import I32, I64, POINTER, Function, IrValue, Pointer, routine

# Calls beyond this many at once run on their own thread alone.
_BOARDS = 16
# A board's units are cut into parts. Each has a cache line, which counts its claimed units.
_PARTS, _COUNTS = 16, 128
_BOARD_BYTES = _COUNTS + 64 * _PARTS
# `_MEMBERS` counts the helpers at work, plus `_OPEN` while more may join.
_TAKEN, _MEMBERS, _SEATED, _UNITS, _SEATS, _WORK, _FRAME = range(0, 56, 8)
_OPEN = 1 << 32
# About a tenth of a millisecond of pauses.
_PATIENCE = 4096
# The count of helpers follows the boards, and then whether one of them is fetching ahead.
_HELPERS = _BOARDS * _BOARD_BYTES
_FETCHER = _HELPERS + 8

_read, _write, _update = Pointer.load_atomic, Pointer.store_atomic, Pointer.update_atomic


def _take_units(board: Pointer, seat: IrValue) -> None:
    """Runs a board's units until none is left: the thread's own part first, then the others.

    A thread claims ever shorter runs, so that all finish together. The first part goes to a helper,
    since that is what `lookahead` has brought into a helper's cache.
    """
    f, units, seats = board.f, _read(board + _UNITS), _read(board + _SEATS)
    work, frame = ((board + at).load(POINTER) for at in (_WORK, _FRAME))
    parts, sharers = seats.min(_PARTS), (seats + (_PARTS - 1)) // _PARTS
    for turn in f.loop(parts):
        part = (seat + turn + parts - 1) % parts
        taken = board + _COUNTS + 64 * part
        first, last = units * part // parts, units * (part + 1) // parts
        for _ in f.repeat(lambda: first + _read(taken) < last):  # noqa: B023
            count = ((last - first - _read(taken)).max(0) // (2 * sharers)).max(1)
            start = first + _update(taken, "add", count)
            with f.when(start < last):
                work.call(frame, start, (start + count).min(last), seat)


@routine
def _helper(f: Function) -> None:
    state, idle = f.buffer("state"), f.variable(f.constant(0, I64))
    fetches = _update(state + _FETCHER, "xchg", 1).equals(0)
    for _ in f.repeat(lambda: idle.get() < _PATIENCE):
        idle.set(idle.get() + 1)
        with f.when(fetches):
            f.call(lookahead.fetch)
        with f.when(fetches ^ 1):
            f.isa.pause(f)
        for at in f.loop(_HELPERS, _BOARD_BYTES):
            board = state + at
            is_open = _read(board + _MEMBERS) >= _OPEN
            with f.when(is_open & (_read(board + _SEATED) < _read(board + _SEATS))):
                # Once it is counted on an open board, the caller's buffers stay alive.
                with f.when(_update(board + _MEMBERS, "add", 1) >= _OPEN):
                    seat = _update(board + _SEATED, "add", 1)
                    with f.when(seat < _read(board + _SEATS)):
                        _take_units(board, seat)
                        idle.set(f.constant(0, I64))
                _update(board + _MEMBERS, "sub", 1)
    with f.when(fetches):
        _write(state + _FETCHER, 0)
    _update(state + _HELPERS, "sub", 1)


def _succeeds(frame: Pointer, name: str, **fields: Pointer) -> IrValue:
    error, f = ffi.call_api(frame, name, **fields), frame.f
    with f.when(error.differs(f.null)):
        ffi.call_api(frame, "Error_Destroy", error=error)
    return error.equals(f.null)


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

    A *seat* is a thread's index within the call. It is never shared, so it may own scratch memory.
    """
    frame, work = f.buffer("frame"), f.buffer("work")
    units, seats = f.size("units"), f.size("seats")
    state = f.declare("state", f"global [{_HELPERS + 64} x i8] zeroinitializer, align 128")
    zero, found = f.constant(0, I64), f.variable(f.constant(-1, I64))
    with f.when(seats > 1):
        _summon(frame, state, seats)
        for at in f.loop(_HELPERS, _BOARD_BYTES):
            with f.when((found.get() < 0) & (units > 1)):
                found.set(_update(state + at + _TAKEN, "xchg", 1).equals(0).where(at, -1))
    with f.when(found.get() < 0):
        work.call(frame, zero, units, zero)
    with f.when(found.get() >= 0):
        board = state + found.get()
        posted = {_SEATED: 1, _UNITS: units, _SEATS: seats, _WORK: work, _FRAME: frame}
        for offset, value in posted.items():
            _write(board + offset, value)  # type: ignore[arg-type]
        for part in f.loop(seats.min(_PARTS)):
            _write(board + _COUNTS + 64 * part, 0)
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
