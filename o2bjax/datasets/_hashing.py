"""Words and open-ended categories as positions in one block of features, which all such columns share.

Stored models depend on these positions, so neither the hash nor the pattern of a word may change.
"""

import collections
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import murmurhash3_32

_WORD = r"\w\w+"
_LONGEST_CATEGORY = 256  # Later bytes are ignored, so that one huge cell cannot widen a whole array.
_MOST_NAMED = 20_000  # A model keeps this many tokens of a column, to name its coefficients.


def _vectorizer(size: int) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer  # It takes a second to load, and few tables need it.

    words = {"preprocessor": lambda text: unicodedata.normalize("NFC", text.casefold()), "token_pattern": _WORD}
    return HashingVectorizer(**words, n_features=size, binary=True, alternate_sign=False)


def _shifted(places: np.ndarray, column: str, size: int) -> np.ndarray:
    """Adds an offset for the column, so that one token hashes differently in each. `size` is a power of two."""
    return (places + murmurhash3_32(column, positive=True) % size) & (size - 1)


def word_places(words: Sequence[str], column: str, size: int) -> np.ndarray:
    """The positions that `bags_of_words` gives these words in the hashed block."""
    return _shifted(np.array([abs(murmurhash3_32(word)) for word in words], np.int64), column, size)


def as_numbers(tokens: Sequence[str] | np.ndarray) -> np.ndarray:
    """UTF-8 text as 8-byte integers, with a column for each token. Trailing rows that are all zero are dropped."""
    if not isinstance(tokens, np.ndarray):
        tokens = np.array([token.encode()[:_LONGEST_CATEGORY] for token in tokens], bytes)
    pieces = -(-tokens.itemsize // 8)
    numbers = np.ascontiguousarray(tokens, f"S{8 * pieces}").view("<u8").reshape(len(tokens), pieces).T
    return np.array([numbers[0], *itertools.takewhile(np.any, numbers[1:])])


def category_hashes(numbers: np.ndarray) -> np.ndarray:
    """A hash of each token of `as_numbers`, by SplitMix64's finaliser (Steele, Lea and Flood 2014).

    A stream has too many cells to make a Python string of each, as scikit-learn's hash would need.
    """
    hashes = np.zeros(numbers.shape[1], np.uint64)
    for piece in numbers:
        mixed = hashes ^ piece
        mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
        hashes = np.where(piece, mixed ^ (mixed >> 31), hashes)
    return hashes


def category_places(hashes: np.ndarray, column: str, size: int) -> np.ndarray:
    """A place comes from the top 30 bits of a hash, so that the shift cannot overflow int32."""
    return _shifted((hashes >> 34).astype(np.int32), column, size)


def bags_of_words(texts: Sequence[str], column: str, size: int) -> sparse.csr_matrix:
    """A row of unit norm for each text, with equal entries at the hashed positions of its words."""
    bags = _vectorizer(size).transform(texts)
    return sparse.csr_matrix((bags.data, _shifted(bags.indices, column, size), bags.indptr), bags.shape)


def commonest(tokens: Sequence[str], counts: np.ndarray) -> tuple[str, ...]:
    return tuple(tokens[place] for place in np.argsort(-counts, kind="stable")[:_MOST_NAMED])


def commonest_words(texts: Sequence[str]) -> tuple[str, ...]:
    words_of = _vectorizer(1).build_analyzer()
    counts = collections.Counter(word for text in texts for word in words_of(text))
    return tuple(word for word, _ in counts.most_common(_MOST_NAMED))
