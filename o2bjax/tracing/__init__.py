"""Reads what JAX has traced: to rewrite a step, and to tell whether two calls are the same program."""

from o2bjax.tracing._code import Call, Code, Operation, code_of, is_users_class, tokens, traced, users_code
from o2bjax.tracing._jaxprs import CALLS, bind, can_walk_jaxprs, equations, inner_jaxprs, walk
from o2bjax.tracing._jit import jit_by_code
from o2bjax.tracing._precision import resolution

__all__ = [
    "CALLS",
    "Call",
    "Code",
    "Operation",
    "bind",
    "can_walk_jaxprs",
    "code_of",
    "equations",
    "inner_jaxprs",
    "is_users_class",
    "jit_by_code",
    "resolution",
    "tokens",
    "traced",
    "users_code",
    "walk",
]
