"""Words and open-ended categories as positions in one block of features, which all such columns share.

Stored models depend on these positions, so neither the hash nor the pattern of a word may change.
"""

import collections
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.utils import murmurhash3_32

_WORD = r"\w\w+"
_MOST_NAMED = 20_000  # A model keeps this many tokens of a column, to name its coefficients.


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _vectorizer(size: int) -> HashingVectorizer:
    return HashingVectorizer(
        preprocessor=_folded, token_pattern=_WORD, n_features=size, binary=True, alternate_sign=False
    )


def _shifted(places: np.ndarray, column: str, size: int) -> np.ndarray:
    """Gives one token different places in different columns."""
    return (places + murmurhash3_32(column, positive=True) % size) % size


def token_hash(token: str) -> int:
    """The hash that `HashingVectorizer` gives a word."""
    return abs(murmurhash3_32(token))  # type: ignore[no-any-return]


def places_of(hashes: Iterable[int], column: str, size: int) -> np.ndarray:
    """The place of each word or category."""
    return _shifted(np.fromiter(hashes, np.int64), column, size)


def bags_of_words(texts: Sequence[str], column: str, size: int) -> sparse.csr_matrix:
    """A row of length 1 for each text, with equal entries at the places of its words."""
    bags = _vectorizer(size).transform(texts)
    return sparse.csr_matrix((bags.data, _shifted(bags.indices, column, size), bags.indptr), bags.shape)


def commonest(tokens: Sequence[str], counts: np.ndarray) -> tuple[str, ...]:
    return tuple(tokens[place] for place in np.argsort(-counts, kind="stable")[:_MOST_NAMED])


def commonest_words(texts: Sequence[str]) -> tuple[str, ...]:
    words_of = _vectorizer(1).build_analyzer()
    counts = collections.Counter(word for text in texts for word in words_of(text))
    return tuple(word for word, _ in counts.most_common(_MOST_NAMED))
