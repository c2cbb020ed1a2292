"""Finds the lowest floating-point precision that is used in computing a loss from a point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from o2bjax._settings import PyTree
from o2bjax.tracing._jaxprs import equations

# An accelerator may round the operands of a float32 product to bfloat16, unless it is asked for one of these.
_EXACT_PRODUCTS = {"HIGHEST", "F32_F32_F32", "F64_F64_F64"}
_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}


def resolution(function: Callable[[PyTree], Array], x: PyTree) -> float:
    """The largest machine epsilon on the way from `x` to `function(x)`.

    It reads the backward pass, which holds only the operations that depend on `x`. So data may be stored in any type.
    """
    found: list[float] = []

    def inspect(x: PyTree) -> None:
        value, backward = jax.vjp(function, x)
        found.extend(map(_epsilon, equations(jax.make_jaxpr(backward)(value))))

    with jax.default_matmul_precision("highest"):
        jax.eval_shape(inspect, x)
    return max([*found, *(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))])


def _epsilon(equation: Any) -> float:
    name, parameters = equation.primitive.name, equation.params
    if name == "reduce_precision":
        return 2.0 ** -parameters["mantissa_bits"]
    if name in _PRODUCTS:
        precision = parameters.get("precision")
        asked = precision if isinstance(precision, tuple) else (precision,)
        is_float64 = all(operand.aval.dtype == jnp.float64 for operand in equation.invars)
        if not is_float64 and not {getattr(each, "name", None) for each in asked} <= _EXACT_PRODUCTS:
            return float(jnp.finfo(jnp.bfloat16).eps)
    if name != "convert_element_type" or not jnp.issubdtype(parameters["new_dtype"], jnp.floating):
        return 0.0
    return float(jnp.finfo(parameters["new_dtype"]).eps)
