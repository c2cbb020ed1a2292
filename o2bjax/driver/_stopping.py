"""Stopping on a certificate, at steps that depend on nothing but the run."""

import numbers
from typing import Any

import jax
import numpy as np

from o2bjax.certificates import certificates_in, is_monitor
from o2bjax.engine import Program, Result
from o2bjax.engine.data import Rows


class Tolerance:
    """Checks the gap after 1, 2, …, 8, 10, 12, 14, 16, 20, … units of work: four times for each doubling.

    The unit is an epoch if a check makes a pass over the data, and a step otherwise.
    """

    def __init__(self, value: Any, program: Program, template: Result) -> None:
        if isinstance(value, bool) or not isinstance(value, numbers.Real | jax.Array) or not float(value) > 0:
            raise ValueError(f"tolerance must be a positive number, got {value!r}")
        certificates = certificates_in(template.certificate)
        if not certificates:
            raise ValueError("tolerance= stops on a certificate: pass certificate= too, such as LowerModel()")
        if all(certificate.holds == "in expectation" for certificate in certificates):
            raise ValueError(
                "tolerance= cannot stop on a certificate that holds only in expectation, since the run would stop "
                'on a lucky reading. Use HighProbability, or LowerModel with sampling="shuffle".'
            )
        self.value, self.unit = float(value), 1
        needs_epochs = any(monitor.needs_epochs for monitor in jax.tree.leaves(program.monitors, is_monitor))
        if needs_epochs and isinstance(program.source, Rows):
            self.unit = -(-program.source.count // program.source.batch_size)

    def next_check(self, step: int) -> int:
        """The first step after `step` at which the gap is read."""
        units = step // self.unit
        spacing = 1 << max(units.bit_length() - 3, 0)  # The checks are the numbers with three significant bits.
        return (units // spacing + 1) * spacing * self.unit

    def is_check(self, step: int) -> bool:
        return step > 0 and self.next_check(step - 1) == step

    def is_met(self, result: Result) -> bool:
        """Whether every run that has not failed has proved its gap small enough, with no certificate refuted."""
        is_refuted = np.any(jax.tree.leaves(result.progress.refuted), axis=0)
        gaps = [np.asarray(each.gap) for each in certificates_in(result.certificate) if each.holds != "in expectation"]
        is_proved = (np.min(gaps, axis=0) <= self.value) & ~is_refuted
        return bool(np.all(is_proved | ~np.asarray(result.ok)))
