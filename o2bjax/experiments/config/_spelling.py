"""Matches names regardless of case and punctuation, and suggests the nearest one for a misspelling."""

import difflib
from collections.abc import Iterable


def folded(name: str) -> str:
    """The name in lower case, with only its letters and digits."""
    return "".join(filter(str.isalnum, name)).casefold()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them."""
    by_fold = {folded(choice): choice for choice in choices}
    if near := difflib.get_close_matches(folded(word), by_fold, n=1):
        return f"Did you mean {by_fold[near[0]]!r}?"
    return f"Choose from {', '.join(by_fold.values())}." if by_fold else "It takes none."
