"""Which rows a step sees, as a function of the key and the step alone. Nothing is stored between steps."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def scramble(word: Array) -> Array:
    """The finaliser of MurmurHash3 (Appleby 2011)."""
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _random_words(salt: Array, steps: Array, slots: Array) -> Array:
    """A random word for each step and slot. A JAX key for each would take a fifth of a small step's time."""
    steps = steps.astype(jnp.uint32)
    # One hash alone is a bijection of the steps and never repeats a word, as independent draws do, so two are mixed.
    first, second = (scramble(scramble(steps ^ salt[i]) + salt[i + 1]) for i in (0, 2))
    return scramble(scramble(first + slots[None]) ^ second)


def _top_word(a: Array, b: Array) -> Array:
    """`lax.mulhi` of 32-bit words, which jax 0.10.2 cannot compile for several devices."""
    (a1, a0), (b1, b0) = (a >> 16, a & 0xFFFF), (b >> 16, b & 0xFFFF)
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


def independent_rows(key: Array, steps: Array, batch_size: int, rows: int) -> Array:
    """Uniform row numbers of shape `(len(steps), batch_size)`."""
    salt, slots = jax.random.bits(jax.random.clone(key), (4,), jnp.uint32), 2 * jnp.arange(batch_size, dtype=jnp.uint32)
    high, low = (_random_words(salt, steps[:, None], slots + half) for half in (0, 1))
    # This is floor(u × rows) for a 64-bit fraction u. A 32-bit word modulo `rows` would be biased on a large table.
    count = jnp.uint32(rows)
    middle = high * count
    return (_top_word(high, count) + (middle + _top_word(low, count) < middle).astype(jnp.uint32)).astype(jnp.int32)


def first_position(steps: Array, batch_size: int, rows: int) -> tuple[Array, Array]:
    """`divmod(steps × batch_size, rows)`, by doubling, since the product may not fit in 32 bits."""
    count = jnp.uint32(rows)
    one = (steps // rows).astype(jnp.uint32), (steps % rows).astype(jnp.uint32)

    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        wraps = (a[1] + b[1] >= count).astype(jnp.uint32)
        return a[0] + b[0] + wraps, a[1] + b[1] - wraps * count

    total = one
    for bit in bin(batch_size)[3:]:
        total = add(total, total)
        total = add(total, one) if bit == "1" else total
    return total


def positions(steps: Array, batch_size: int, rows: int) -> tuple[Array, Array]:
    """The epoch of each slot of each batch, and its place in that epoch. Batches run on across epochs."""
    epoch, place = first_position(steps, batch_size, rows)
    places = place[..., None] + jax.lax.broadcasted_iota(jnp.uint32, (*place.shape, batch_size), place.ndim)
    return epoch[..., None] + places // rows, places % rows


def shuffled_rows(key: Array, epoch: Array, place: Array, rows: int) -> Array:
    """The row at `place` in the permutation of `epoch`, without building the permutation.

    A Feistel network permutes a grid just large enough for the rows, and is applied again to any cell that
    lands beyond them (Black and Rogaway 2002).
    """
    height = math.isqrt(rows - 1) + 1
    width = -(-rows // height)
    salt = jax.random.bits(jax.random.clone(key), (2,), jnp.uint32)
    epoch_key = scramble(scramble(epoch ^ salt[0]) + salt[1])

    def double_round(number: Array, cell: tuple[Array, Array]) -> tuple[Array, Array]:
        down, across = cell
        round_key = scramble(epoch_key + jnp.asarray(number, jnp.uint32) * jnp.uint32(0x9E3779B9))
        down = (down + (scramble(round_key ^ across) >> 1)) % height
        return down, (across + (scramble(~round_key ^ down) >> 1)) % width

    def permute(index: Array) -> Array:
        # A small grid offers few bits to each round, so it takes more rounds to mix.
        down, across = jax.lax.fori_loop(0, 3 if rows > 256 else 8, double_round, (index // width, index % width))
        return down * width + across

    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, pending = state
        index = jnp.where(pending, permute(index), index)
        return index, index >= rows

    start = place.astype(jnp.uint32), jnp.ones(place.shape, bool)
    return jax.lax.while_loop(lambda state: state[1].any(), walk, start)[0].astype(jnp.int32)
