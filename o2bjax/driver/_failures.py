"""What the host says about a run that met a NaN or an infinity, and about a certificate that claims nothing."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from o2bjax.certificates import Fault, certificates_in
from o2bjax.driver._position import Position
from o2bjax.engine import Result
from o2bjax.engine.data import Source

_REMEDY = (
    "Lower the step size or give the learner a bounded domain, "
    "and check that the loss has a finite gradient and that no schedule or weight turns negative."
)
_MOST_LISTED = 10  # A warning names at most this many of the failed runs.


def failure(last_ok: Position, failed_step: int, source: Source) -> FloatingPointError:
    """The error for a run that was finite at the position `last_ok` and had failed by `failed_step`.

    Bisection finds the exact step, which costs about as much as the chunk did. A GPU may round differently the second
    time, so the step is named as the first only if it fails again.
    """
    while failed_step - last_ok.step > 1:
        middle = last_ok.move((last_ok.step + failed_step) // 2, source, read=False)
        last_ok, failed_step = (middle, failed_step) if middle.result.ok else (last_ok, middle.step)
    when = "by" if last_ok.move(failed_step, source, read=False).result.ok else "at"
    return FloatingPointError(f"the run failed {when} step {failed_step:,}: {_likely_cause(failed_step, source)}")


def _likely_cause(failed_step: int, source: Source) -> str:
    for path, leaf in jax.tree.leaves_with_path(getattr(source, "arrays", None)):
        if not jnp.isfinite(leaf).all():
            return (
                f"data{jax.tree_util.keystr(path)} holds NaN or infinite values. Drop those rows or fill them in. "
                "If the loss masks them, mask its inputs and not its result, or else lower the step size."
            )
    if failed_step <= 1:
        return (
            "x0, or the loss or its gradient there, is NaN or infinite, or the first step overflowed. "
            "Start from another point, or lower the step size."
        )
    return f"the loss, its gradient or the method's state became NaN or infinite. {_REMEDY}"


def warn_of_void_certificates(result: Result, already: set[str]) -> None:
    """Warns once of each reason that voids a certificate of a run that has not failed, and adds it to `already`."""
    for certificate in certificates_in(result.certificate):
        faults = np.asarray(certificate.fault)
        reason = certificate.replace(fault=faults[np.asarray(result.ok) & (faults != Fault.NO_STEPS)]).reason
        if reason and reason not in already:
            already.add(reason)
            warnings.warn(f"the certificate claims nothing: {reason}", RuntimeWarning, stacklevel=2)


def warn_of_failed_runs(result: Result, seeds: np.ndarray) -> None:
    failed = np.argwhere(~np.asarray(result.ok))
    if not len(failed):
        return
    names = [
        f"seed {seeds[seed]}" + (f" of method{''.join(f'[{index}]' for index in setting)}" if setting else "")
        for *setting, seed in failed[:_MOST_LISTED]
    ]
    listed = ", ".join(names) + (", …" if len(failed) > _MOST_LISTED else "")
    warnings.warn(
        f"{len(failed)} of {result.ok.size} runs met a NaN or an infinity (see result.ok): {listed}. {_REMEDY}",
        RuntimeWarning,
        stacklevel=3,
    )
