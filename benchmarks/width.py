"""`solve` on smooth losses of many unknowns, beside an L-BFGS that is told when to stop."""

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, race
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

import o2bjax as o2b

GENERATOR = np.random.default_rng(0)


# Each problem gives a loss, a start, the data, and the strength of the L2 penalty on "w". The intercepts "b" are free.
def logistic(columns):
    X = GENERATOR.normal(size=(2000, columns)) * np.geomspace(0.3, 3, columns)
    y = np.sign(X @ GENERATOR.normal(size=columns) / columns**0.5 + 1 + GENERATOR.logistic(size=2000))

    def loss(x, row):
        return jnp.logaddexp(0, -row[1] * (row[0] @ x["w"] + x["b"]))

    return loss, {"w": np.zeros(columns), "b": np.zeros(())}, (X, y), 1e-2


def hashed_counts():
    places = GENERATOR.zipf(1.2, (200_000, 4)) % 50_000
    y = GENERATOR.poisson(np.exp(0.3 * GENERATOR.normal(size=50_000)[places].sum(axis=1)))

    def loss(x, row):
        score = x["w"][row[0]].sum() + x["b"]
        return jnp.exp(score) - row[1] * score + jax.scipy.special.xlogy(row[1], row[1]) - row[1]

    return loss, {"w": np.zeros(50_000), "b": np.zeros(())}, (places, y.astype(float)), 1e-5


def softmax():
    y = GENERATOR.integers(80, size=6000)
    X = 0.2 * GENERATOR.normal(size=(80, 200))[y] + GENERATOR.normal(size=(6000, 200))

    def loss(x, row):
        return -jax.nn.log_softmax(row[0] @ x["w"] + x["b"])[row[1]]

    return loss, {"w": np.zeros((200, 80)), "b": np.zeros(80)}, (X, y), 1e-2


def line(name, loss, x0, data, strength):
    (start, unravel), data = ravel_pytree(x0), jax.device_put(data)

    def objective(flat, data):
        x = unravel(flat)
        return jax.vmap(loss, (None, 0))(x, data).mean() + strength / 2 * jnp.sum(x["w"] ** 2)

    evaluate = jax.jit(jax.value_and_grad(objective))

    def lbfgs(target):
        def stop_at_target(intermediate_result):
            if intermediate_result.fun <= target:
                raise StopIteration

        options = {"jac": True, "method": "L-BFGS-B", "callback": stop_at_target, "tol": 1e-12}
        return minimize(lambda flat: jax.device_get(evaluate(flat, data)), start, **options).fun

    def ours():
        return o2b.solve(loss, x0, data, penalty={"w": o2b.penalties.L2(strength), "b": None}, rtol=1e-3)

    solution, minimum = ours(), lbfgs(-np.inf)
    assert solution.converged and solution.value - minimum <= solution.gap
    seconds = race({"ours": ours, "theirs": lambda: lbfgs(1.001 * minimum)}, repeats=3)
    ratio = seconds["theirs"] / seconds["ours"]
    return [name, f"{start.size:,}", f"{seconds['ours']:.2f}", f"{solution.epochs:.0f}", f"{ratio:.2g}"]


if __name__ == "__main__":
    with jax.enable_x64():
        lines = [line("logistic, 2,000 rows", *logistic(columns)) for columns in (120, 250, 1000, 4000)]
        lines.append(line("softmax with 80 intercepts, 6,000 rows", *softmax()))
        lines.append(line("Poisson on hashed categories, 200,000 rows", *hashed_counts()))
    publish("width", ["problem", "unknowns", "`solve`, s", "passes", "L-BFGS ÷ `solve`"], lines)
