"""Trains prepared weights to give the native function's outputs."""

import functools
import math
import numbers
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util import progress as bars
from jaxquant._util.warnings import brief, warn
from jaxquant.api import storage
from jaxquant.api.sharding import placed
from jaxquant.formats import QArray
from jaxquant.plan import Precision
from jaxquant.ptq import adjustments, losses
from jaxquant.ptq.adjustments import Latents
from jaxquant.ptq.gptq import gptq
from jaxquant.ptq.masks import Mask
from jaxquant.ptq.running import Batch, Model, each_batch, replayable
from jaxquant.ptq.segments import arrays_of
from jaxquant.ptq.student import Changes, Student
from jaxquant.tracking.leaves import is_prepared, key_path

_HELD_OUT = 8  # One batch in this many.
_CHECKS = 5
_VERSION = 1
# Adam moves by about its rate in each step, so noise alone adds up to rate · √steps. These set that
# drift: a scale's in units of 2**-bits (about the rounding error), and a code's in levels.
_SCALE_REACH, _CODE_REACH = 0.25, 0.1
_MOMENTUM, _MEMORY = 0.9, 0.99


class _State(NamedTuple):
    """The training state, as a checkpoint holds it. `moments` are Adam's, for each unit."""

    step: Any
    first_loss: Any
    best_loss: Any
    best: Changes
    latents: list[Latents]
    moments: list[Any]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _adam(
    latents: Latents, moments: Any, gradients: Latents, count: Any, rates: Any, unit: Any
) -> tuple[Latents, Any]:
    moved, means, squares = {}, {}, {}
    for name, x in latents.items():
        g = jnp.nan_to_num(gradients[name] / unit, posinf=0, neginf=0)
        means[name] = _MOMENTUM * moments[0][name] + (1 - _MOMENTUM) * g
        squares[name] = _MEMORY * moments[1][name] + (1 - _MEMORY) * g * g
        size = jnp.sqrt(squares[name] / (1 - _MEMORY**count)) + 1e-15
        moved[name] = x - rates[name == "codes"] * means[name] / (1 - _MOMENTUM**count) / size
    return moved, (means, squares)


def _check_start(params: Any, start: Any) -> None:
    own, theirs = (
        {key_path(path): leaf for path, leaf in jax.tree.flatten_with_path(tree, is_prepared)[0]}
        for tree in (params, start)
    )
    for key in {**own, **theirs}:
        shapes = [getattr(d[key], "shape", ()) if key in d else "nothing" for d in (own, theirs)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"start must be these params, quantized, but under {key!r} it has {shapes[1]} "
                f"where they have {shapes[0]}."
            )
    pairs = zip(own.values(), theirs.values(), strict=True)
    if not any(isinstance(q, QArray) and not is_prepared(w) for w, q in pairs):
        raise ValueError(
            "start holds no QArray where params has floats. Pass the float weights as params, and "
            "the result of gptq or quantize_weights as start."
        )


def _fingerprint(*parts: Any) -> int:
    """A checksum of the arguments, which ties a checkpoint to the call that wrote it."""
    total = 0
    for leaf in jax.tree.leaves(parts):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        data = np.ascontiguousarray(leaf).view(np.uint8) if arrays_of(leaf) else None
        total = zlib.crc32(_spelled(leaf).encode() if data is None else data.data, total)
    return total


def _spelled(leaf: Any) -> str:
    plain = isinstance(leaf, str | numbers.Number)
    return repr(leaf) if plain else getattr(leaf, "__name__", type(leaf).__name__)


def _resumed(path: Any, fresh: _State, fingerprint: int) -> _State:
    saved = storage.load(path)
    if not isinstance(saved, dict) or saved.get("distill") != [_VERSION, fingerprint]:
        raise ValueError(
            f"{path} is no checkpoint of this call: the weights, batches or options differ. Remove "
            "it, or name another file."
        )
    leaves, tree = jax.tree.flatten(fresh)
    pairs = zip(saved["state"], leaves, strict=True)
    restored = [placed(x, old) if isinstance(old, jax.Array) else x for x, old in pairs]
    return jax.tree.unflatten(tree, restored)


def _checked(student: Student, state: _State, held: list[int]) -> _State:
    """Updates `state.best` by held-out loss. Trained codes must also beat the original codes."""
    candidates = [list(map(adjustments.changes, student.starts, state.latents))]
    if any("codes" in own for own in state.latents):
        units = zip(student.starts, candidates[0], strict=True)
        old = [own | {"codes": q.codes} if "codes" in own else own for (q, _), own in units]
        candidates.insert(0, old)
    for changes, loss in zip(candidates, student.losses(candidates, held), strict=True):
        if loss < state.best_loss:
            state = state._replace(best=changes, best_loss=loss)
    return state


def distill(
    fn: Callable[..., Any],
    precision: Precision,
    params: Any,
    batches: Iterable[Batch],
    *,
    steps: int,
    loss: losses.Loss = "kl",
    start: Any = None,
    mask: Mask | None = None,
    rounding: bool | None = None,
    rate: float = 1.0,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Any:
    """As `gptq`, and then trains the result to match the native outputs.

    Formats and bytes do not change, nor do the leaves that stay floats. Every eighth batch, counted
    from the last, is held out of training. The result is the step that did best on those, or the
    start. The same arguments give the same result.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        precision: What it will be decorated with.
        params: Its float weights. They are left as they are.
        batches: Tuples of its other arguments, of any shapes. They are kept in memory. With
            `start`, give others than it was fitted to: on those it looks better than it is.
        steps: How many to take, each on one batch.
        loss: "kl" for logits, "mse", or a function `loss(output, native_output)`.
        start: A quantized tree to begin from, such as an earlier result. By default `gptq`'s.
        mask: As in `calibrate`. Outputs that it leaves out are zeros to the loss.
        rounding: Whether to train the codes too, which takes four floats for each. By default they
            are trained where nothing finer can be, as in mxfp4 and nvfp4 without `+smooth`.
        rate: A factor on the learning rate, which suits the format's bits and the `steps`.
        checkpoint: A file in which to keep the state of training. If it exists, the same call goes
            on from there, to the same result.
        progress: Whether to show a progress bar, where tqdm is installed.

    Example:
        >>> layer = lambda p, x: x @ p["w"]
        >>> params, batches = {"w": jnp.array([0.7, 1.0])}, [(jnp.ones((1, 2)),)] * 2
        >>> small = distill(layer, "w=int2", params, batches, steps=50, loss="mse")
        >>> round(float(small["w"].dequantize().sum()), 2)
        1.7
    """
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool) or steps < 0:
        raise ValueError(f"steps must be a whole number, 0 or more, but got {steps!r}.")
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf:
        raise ValueError(f"rate must be a finite number above 0, but got {rate!r}.")
    if not callable(loss) and not (isinstance(loss, str) and loss in losses.NAMED):
        raise ValueError(
            f"loss must be 'kl', 'mse' or a function (output, native_output), not {brief(loss)}."
        )
    if checkpoint is not None and not os.path.isdir(os.path.dirname(os.path.abspath(checkpoint))):
        raise FileNotFoundError(f"The folder of the checkpoint {checkpoint} does not exist.")
    model = Model.of(fn, precision, mask)
    kept = list(each_batch(replayable(batches)))
    if start is None:
        start = gptq(fn, precision, params, kept, mask=mask, progress=progress)
    else:
        _check_start(params, start)
    student = Student(model, params, start, kept, loss, rounding)
    if not any(student.latents):
        warn("Nothing was trained: no weight was prepared with scales or codes that can be.")
        return start
    held = list(range(len(kept)))[::-_HELD_OUT]
    trained = [number for number in range(len(kept)) if number not in held] or held
    if len(kept) == 1:
        warn("With one batch none can be held out, so the result may suit only that one. Add more.")

    latents, plan = student.latents, model.plan
    pairs = zip(student.starts, latents, strict=True)
    best = [{name: getattr(q, name) for name in own} for (q, _), own in pairs]
    zeros = [tuple(jax.tree.map(jnp.zeros_like, own) for _ in range(2)) for own in latents]
    state = _State(0, 0.0, 0.0, best, latents, zeros)
    options = (repr(plan), plan.to_dict()[1], int(steps), loss, mask, rounding, float(rate))
    fingerprint = _fingerprint(params, start, kept, options) if checkpoint else 0
    if checkpoint and os.path.exists(checkpoint):
        state = _resumed(checkpoint, state, fingerprint)
    else:
        (first,) = student.losses([best], held)
        if not math.isfinite(first):
            raise ValueError(
                f"The loss on the batches {held} is NaN or infinite before any training. Fix the "
                "data or the model, or leave those batches out."
            )
        state = state._replace(first_loss=first, best_loss=first)

    with bars.bar("distilling", steps - state.step, progress) as advance:
        for step in range(state.step, steps):
            epoch, place = divmod(step, len(trained))
            number = np.random.default_rng(epoch).permutation(trained)[place]
            # The rate rises over the first twentieth, and then falls to zero.
            pace = rate * min((step + 1) / (steps / 20), 1 - step / steps) / math.sqrt(steps)
            _train(student, state, int(number), step, pace)
            if (step + 1) * _CHECKS // steps > step * _CHECKS // steps:
                state = _checked(student, state._replace(step=step + 1), held)
                if checkpoint:
                    record = {"distill": [_VERSION, fingerprint], "state": jax.tree.leaves(state)}
                    storage.save(checkpoint, record)
            advance()
    return student.tree(state.best)


def _train(student: Student, state: _State, number: int, step: int, pace: float) -> None:
    """Takes one Adam step on batch `number`, and updates `state` in place."""
    try:
        gradients = student.gradients(state.latents, number)
    except (ValueError, NotImplementedError) as error:
        error.add_note("distill differentiates the function in reverse mode. gptq does not.")
        raise
    size = np.float32(abs(state.first_loss) or 1)
    for i, (start, own) in enumerate(zip(student.starts, gradients, strict=True)):
        if own:
            reaches = _SCALE_REACH * 2.0 ** -min(start.q.format.bits, 6), _CODE_REACH
            rates = [np.float32(pace * reach) for reach in reaches]
            state.latents[i], state.moments[i] = _adam(
                state.latents[i], state.moments[i], own, np.float32(step + 1), rates, size
            )
