"""Reads what JAX has traced: to rewrite a step, and to tell whether two calls are the same program."""

from o2bjax.tracing._code import (
    Call,
    Code,
    Operation,
    code_of,
    is_users_class,
    is_users_function,
    releases,
    tokens,
    traced,
    users_code,
)
from o2bjax.tracing._jaxprs import CALLS, bind, can_walk_jaxprs, equations, inner_jaxprs, needed_equations, walk
from o2bjax.tracing._jit import jit_by_code
from o2bjax.tracing._precision import resolution
from o2bjax.tracing._rewriting import jvp_of_perturbed, reinterpreted, with_derivative
from o2bjax.tracing._structure import as_terms, has_constant_derivative, has_curvature

__all__ = [
    "CALLS",
    "Call",
    "Code",
    "Operation",
    "as_terms",
    "bind",
    "can_walk_jaxprs",
    "code_of",
    "equations",
    "has_constant_derivative",
    "has_curvature",
    "inner_jaxprs",
    "is_users_class",
    "is_users_function",
    "jit_by_code",
    "jvp_of_perturbed",
    "needed_equations",
    "reinterpreted",
    "releases",
    "resolution",
    "tokens",
    "traced",
    "users_code",
    "walk",
    "with_derivative",
]
