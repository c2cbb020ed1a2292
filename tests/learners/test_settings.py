"""What learners refuse, and what they say about themselves. Nothing here is compiled."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from learners.catalogue import BALL, CATALOGUE, QUICK

import o2bjax as o2b
from o2bjax import learners as L
from o2bjax.domains import Ball
from o2bjax.engine.loop._backend import _fits_in_kernel
from o2bjax.tracing import equations


@pytest.mark.parametrize("name", CATALOGUE)
def test_senseless_settings_are_refused_by_name(name):
    for field in dataclasses.fields(CATALOGUE[name]):
        if field.name == "mask":
            continue  # It is checked against the start.
        may_be_infinite = (name, field.name) in [
            ("Prodigy", "max_step_size"),
            ("Prodigy", "growth"),
            ("Polyak", "max_step"),
        ]
        for value in *[-1.0] * (field.name != "floor"), math.nan, "1", *[math.inf] * (not may_be_infinite):
            with pytest.raises((TypeError, ValueError), match=field.name):
                CATALOGUE[name].replace(**{field.name: value})


@pytest.mark.parametrize(
    "build",
    [
        *(
            lambda kind=kind: kind(domain=BALL)
            for kind in (L.KT, L.COCOB, L.COCOBBackprop, L.ONSBetting, L.FreeGrad, L.ScInOL2, L.FTRLProximal, L.AdaGrad)
        ),
        lambda: L.ScaleFreeFTRL(domain=BALL, per_coordinate=True),
        lambda: L.DiscountedFTRL(domain=BALL, per_coordinate=True),
        lambda: L.Sum(L.KT(), L.OGD(0.1, BALL)),
        lambda: L.MagnitudeDirection(magnitude=L.OGD(0.1, BALL)),
        lambda: L.MagnitudeDirection(direction=L.KT()),
        lambda: L.MagnitudeDirection(direction=L.OGD(0.1, Ball(center=1.0))),
    ],
)
def test_a_domain_that_voids_the_bound_names_the_remedy(build):
    with pytest.raises(ValueError, match=r"Constrained\("):
        build()


@pytest.mark.parametrize("inner", [L.KT(), L.MagnitudeDirection(), L.Constrained(L.COCOB(), BALL)])
def test_clipping_needs_a_learner_that_accepts_a_growing_bound(inner):
    with pytest.raises(ValueError, match="FreeGrad"):
        L.Clipped(inner)


@pytest.mark.parametrize("kind", [L.OptimisticOGD, L.OptimisticFTRL, L.OnlineNewtonStep])
def test_a_derived_step_size_needs_a_diameter(kind):
    with pytest.raises(ValueError, match="step_size, or a bounded domain"):
        kind()


def test_shapes_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="per_coordinate=True"):
        L.KT(gradient_bound=jnp.ones(2)).init(jnp.zeros(2))
    with pytest.raises(ValueError, match="at most d = 8192"):
        jax.eval_shape(L.OnlineNewtonStep(1.0).init, jnp.zeros(10_000))


@pytest.mark.parametrize(
    "learner",
    [
        L.COCOBBackprop(),
        L.DiscountedFTRL(),
        L.Constrained(L.COCOBBackprop(), BALL),
        L.Constrained(L.AdaGrad(), BALL),
        L.Sum(L.KT(), L.DoG()),
        L.Clipped(L.FTRLProximal(l1=0.1)),
    ],
)
def test_a_learner_without_a_bound_says_so(learner):
    assert not learner.has_regret_bound
    with pytest.raises(NotImplementedError, match="no known regret bound"):
        learner.regret_bound(None, None, None, None)


def conversions(learner):
    yield o2b.classic(learner, o2b.weights.Polynomial(1))
    yield o2b.anytime(learner)
    yield o2b.schedule_free(learner)
    yield o2b.linear_decay(learner, 100)
    yield o2b.non_convex(learner, **({"block": 10} if learner.feasible_set.bounded else {"discount": 0.9}))
    if isinstance(learner, L.OptimisticOGD | L.OptimisticFTRL):
        yield o2b.accelerated(learner)
        yield o2b.accelerated(L.Constrained(learner, Ball()))


@pytest.mark.parametrize("name", [name for name in QUICK if name != "MetaGrad"])  # It solves linear systems.
def test_every_conversion_keeps_its_state_and_the_fast_path(name):
    x0 = jax.ShapeDtypeStruct((54,), jnp.bfloat16)
    layout = lambda tree: jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)
    for method in conversions(QUICK[name]):
        state = jax.eval_shape(lambda m, x: m.init(x), method, x0)
        step = jax.jit(lambda m, s: m.advance(s, m.query(s), value=1.0)).trace(method, state)
        assert layout(step.out_info) == layout(state), method
        outside = [e.primitive.name for e in equations(step.jaxpr, "cpu") if not _fits_in_kernel(e)]
        assert outside == ["svd"] * (name == "FullMatrixAdaGrad"), method
