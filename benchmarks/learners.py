"""Each learner's cost a step inside `minimize`, beside OGD's: hinge loss, one dense sample a step."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from common import publish, race

import o2bjax as o2b
from o2bjax import learners as L

BALL = o2b.domains.Ball(5.0)
LEARNERS = {
    "OGD": L.OGD(0.01),
    "OGD on a ball": L.OGD(0.01, BALL),
    "StronglyConvexOGD": L.StronglyConvexOGD(0.1),
    "AdaGradNorm": L.AdaGradNorm(),
    "AdaGrad": L.AdaGrad(),
    "FTRL": L.FTRL(),
    "FTRLProximal": L.FTRLProximal(l1=1e-4),
    "ScaleFreeFTRL": L.ScaleFreeFTRL(),
    "ScaleFreeFTRL per coordinate": L.ScaleFreeFTRL(per_coordinate=True),
    "DiscountedFTRL": L.DiscountedFTRL(),
    "ExponentiatedGradient": L.ExponentiatedGradient(0.01),
    "AdaHedge": L.AdaHedge(),
    "OptimisticOGD": L.OptimisticOGD(0.01),
    "OptimisticFTRL": L.OptimisticFTRL(0.01),
    "KT": L.KT(),
    "KT per coordinate": L.KT(per_coordinate=True),
    "COCOB": L.COCOB(),
    "COCOBBackprop": L.COCOBBackprop(),
    "ONSBetting": L.ONSBetting(),
    "FreeGrad": L.FreeGrad(),
    "FreeGrad per coordinate": L.FreeGrad(per_coordinate=True),
    "ScInOL2": L.ScInOL2(),
    "DoG": L.DoG(),
    "DoWG": L.DoWG(),
    "Sum of KT and FreeGrad": L.Sum(L.KT(), L.FreeGrad()),
    "MagnitudeDirection": L.MagnitudeDirection(),
    "Constrained KT on a ball": L.Constrained(L.KT(), BALL),
    "Clipped FreeGrad": L.Clipped(L.FreeGrad()),
    "FullMatrixAdaGrad, rank 4 (second order)": L.FullMatrixAdaGrad(rank=4),
    "OnlineNewtonStep (second order)": L.OnlineNewtonStep(1.0),
}


def hinge(w, example):
    features, label = example
    return jnp.maximum(1 - label * (features @ w), 0)


def noisy_classes(width, rows=4096):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, width))
    labels = np.sign(features @ rng.normal(size=width) / width**0.5 + rng.normal(size=rows))
    return jnp.asarray(features / np.linalg.norm(features, axis=1, keepdims=True)), jnp.asarray(labels)


def costs(learners, width, steps):
    """Each learner's nanoseconds a step, and its ratio to OGD."""
    minimize = functools.partial(o2b.minimize, hinge, jnp.zeros(width), noisy_classes(width), key=jax.random.key(0))
    runs = {name: functools.partial(minimize, o2b.classic(learner), steps=steps) for name, learner in learners.items()}
    seconds = race(runs, repeats=3)
    return {name: [f"{1e9 * s / steps:,.0f}", f"{s / seconds['OGD']:.1f}"] for name, s in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[54])
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--only", nargs="+", default=[""], help="time the learners whose names start with these")
    options = parser.parse_args()

    learners = {name: learner for name, learner in LEARNERS.items() if name.startswith(("OGD", *options.only))}
    columns = [costs(learners, width, options.steps) for width in options.widths]
    header = ["Learner", *(text for width in options.widths for text in (f"ns a step, {width} features", "× OGD"))]
    rows = [[name, *(cell for column in columns for cell in column[name])] for name in learners]
    publish("learners" if len(learners) == len(LEARNERS) else "some learners", header, rows)


if __name__ == "__main__":
    main()
