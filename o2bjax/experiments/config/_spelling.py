"""Forgiving the spelling of a name, and suggesting the one that was meant."""

import difflib
from collections.abc import Iterable


def folded(name: str) -> str:
    """What is left of a name without its letter case and the marks between its words."""
    return "".join(filter(str.isalnum, name)).casefold()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them."""
    by_fold = {folded(choice): choice for choice in choices}
    if near := difflib.get_close_matches(folded(word), by_fold, n=1):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"Choose from {', '.join(by_fold.values())}." if by_fold else "It takes none."
