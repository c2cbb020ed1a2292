"""What the loop checks for every certificate, a user's own too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax import _tally
from o2bjax._settings import PyTree
from o2bjax.certificates._certificate import Certificate, Fault
from o2bjax.certificates._monitor import Monitor, Snapshot
from o2bjax.certificates._probes import landmark
from o2bjax.conversions import Method

_LANDMARK_ROUNDING = 1e-4  # The same loss may differ by this share on another device or release.


def refuse_hidden_penalty(method: Method) -> None:
    """Refuses a learner that minimises something other than the objective that a certificate speaks of."""
    if method.learner.has_penalty:
        raise ValueError(
            "this learner minimises the loss plus a penalty of its own, which a certificate cannot see. "
            "Take it off the learner, and pass it as penalty= or put it in the loss."
        )


def first_landmark(run: Snapshot, monitors: list[Monitor]) -> Array | None:
    """The loss at a fixed point, by which `vetted` detects a changed objective. Low-precision losses are refused."""
    if run.objective.resolution(run.method.query(run.state)) > jnp.finfo(jnp.float32).eps:
        raise ValueError(
            "a certificate needs float32 arithmetic or better, but x0 is narrower, or the loss rounds it to a narrower "
            "type or asks for products of less than the highest precision"
        )
    # Independent samples may come from fresh data after a resume.
    is_sampled = run.objective.regime == "iid" or all(monitor.speaks_of_population for monitor in monitors)
    return None if is_sampled else landmark(run)


def vetted(report: Any, run: Snapshot, tally: PyTree, ok: Array, earlier_landmark: Array | None) -> Any:
    """A monitor's report, in which a certificate claims nothing if the run has shown one of its premises false."""

    def vet(certificate: Certificate) -> Certificate:
        is_bound = certificate.holds != "in expectation"
        has_no_fault = True if certificate.fault is None else certificate.fault == 0
        certificate = (
            certificate.unless(has_no_fault & ~jnp.isfinite(certificate.gap), Fault.NOT_FINITE)
            .unless(is_bound & (certificate.gap < 0), Fault.NOT_CONVEX)
            .unless(has_no_fault & (run.step == 0), Fault.NO_STEPS)
        )
        if earlier_landmark is not None:
            change = jnp.abs(landmark(run) - earlier_landmark)
            certificate = certificate.unless(change > _LANDMARK_ROUNDING * earlier_landmark, Fault.OBJECTIVE_CHANGED)
        return certificate.unless(~_tally.is_in_range(tally), Fault.OVERFLOW).unless(~ok, Fault.NOT_FINITE)

    return _map_certificates(vet, report)


def void_if_refuted(was_refuted: Array, report: Any) -> Any:
    """A monitor's report, in which a certificate claims nothing if an earlier reading refuted the loss."""
    return _map_certificates(lambda each: each.unless(was_refuted & jnp.isfinite(each.gap), Fault.NOT_CONVEX), report)


def is_refuted(was_refuted: Array, report: Any) -> Array:
    """Whether this vetted report, or an earlier one, shows that the loss is not convex."""
    refutations = [jnp.any(each.fault == Fault.NOT_CONVEX) for each in certificates_in(report)]
    return jnp.array([was_refuted, *refutations]).any()


def certificates_in(report: Any) -> list[Certificate]:
    return [node for node in jax.tree.leaves(report, is_certificate) if is_certificate(node)]


def _map_certificates(change: Callable[[Certificate], Certificate], report: Any) -> Any:
    return jax.tree.map(lambda node: change(node) if is_certificate(node) else node, report, is_leaf=is_certificate)


def is_certificate(node: Any) -> bool:
    return isinstance(node, Certificate)
