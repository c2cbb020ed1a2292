import inspect
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax._csv import escape_formula
from o2bjax.experiments.config import Config, MethodConfig, load_config
from o2bjax.experiments.config._catalogue import build, build_method, catalogue
from o2bjax.experiments.config._formula import evaluate

CONFIGS = Path(__file__).parents[3] / "configs"
VARIABLES = {name: lambda: 4.0 for name in ("T", "D", "L", "d", "l2", "step_size", "rate")}
BALL = {"name": "Ball", "radius": 2}
REQUIRED = {
    "step_size": "1 / sqrt(T)",
    "strong_convexity": "l2",
    "learner": "FreeGrad",
    "first": "KT",
    "second": {"name": "KT", "per_coordinate": True},
    "domain": BALL,
    "mirror_map": {"name": "PNorm", "p": 1.5},
    "gradient_bound": "D",
}


def test_the_hinge_config_spells_out_the_default():
    assert load_config(CONFIGS / "hinge.toml").model_dump() == load_config(None).model_dump()


def test_a_config_saved_on_windows_with_capitals_reads_the_same(tmp_path):
    text = (CONFIGS / "hinge.toml").read_text(encoding="utf-8").replace('"iid"', '"IID"')
    (tmp_path / "saved.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "saved.toml").model_dump() == load_config(None).model_dump()


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_the_shipped_configs_build(path):
    for method in load_config(path).methods:
        assert method.learner["name"].removeprefix("optax.") in repr(build_method(method, VARIABLES, "").learner)


@pytest.mark.parametrize(
    "name", sorted(set(o2b.learners.__all__) - {"Learner", "Largest", "MirrorMap", "PNorm", "PerBlock"})
)
def test_every_learner_can_be_named(name):
    parameters = inspect.signature(getattr(o2b.learners, name)).parameters
    settings = {key: REQUIRED[key] for key, parameter in parameters.items() if parameter.default is parameter.empty}
    settings |= {"step_size": 0.1} if "step_size" in parameters else {}
    method = build_method(MethodConfig(learner={"name": name.lower(), **settings}), VARIABLES, "")
    assert type(method.learner) is getattr(o2b.learners, name)


def test_every_conversion_can_be_named():
    learner = o2b.learners.OptimisticOGD(0.5, o2b.domains.Ball(2))
    expected = {
        "classic": ({"average_only": True}, o2b.classic(learner, average_only=True)),
        "anytime": ({"weights": "Suffix"}, o2b.anytime(learner, o2b.weights.Suffix(4))),
        "schedule_free": ({"interpolation": "1 - 1/T"}, o2b.schedule_free(learner, interpolation=0.75)),
        "accelerated": ({}, o2b.accelerated(learner)),
        "last_iterate": ({}, o2b.last_iterate(learner)),
        "linear_decay": ({}, o2b.linear_decay(learner, 4)),
        "non_convex": ({"block": "sqrt(T)", "output": "random"}, o2b.non_convex(learner, block=2, output="random")),
    }
    assert expected.keys() == catalogue(o2b.Method).keys()
    for name, (settings, method) in expected.items():
        table = {"name": "OptimisticOGD", "step_size": "2/D", "domain": BALL}
        config = MethodConfig(learner=table, conversion={"name": name, **settings})
        assert repr(build_method(config, VARIABLES, "")) == repr(method)


def test_t_is_1_in_the_first_round_of_schedules_and_of_weights():
    learner = build(o2b.learners.Learner, {"name": "OGD", "step_size": "D / t"}, VARIABLES, "")
    assert learner.iterate(learner.update(learner.init(0.0), 1.0)) == -4
    assert build(o2b.weights.Weights, {"name": "FromFunction", "function": "t^2"}, VARIABLES, "")(3) == 9


@given(st.floats(0.01, 100), st.integers(1, 10**9))
def test_formulas_agree_with_python(norm, horizon):
    value = evaluate("-min(D, 2)**2 + log(T) / (D * sqrt(T))", {"D": lambda: norm, "T": lambda: horizon})
    assert value == pytest.approx(-(min(norm, 2) ** 2) + math.log(horizon) / (norm * horizon**0.5))


@given(st.integers(1, 2**31 - 1), st.integers(1, 30))
def test_horizons_rise_to_the_number_of_steps(steps, count):
    config = Config(steps=steps, horizons=count)
    horizons = config.horizons_of(config.methods[0], rows=1, batch_size=1)
    assert horizons == sorted(set(horizons)) and horizons[0] >= 1 and horizons[-1] == steps and len(horizons) <= count


def test_cells_that_a_spreadsheet_would_run_stay_text():
    cells = "=1+1", " @a", "-x", "-1", "+1", "a=b"
    assert list(map(escape_formula, cells)) == ["'=1+1", "' @a", "'-x", "-1", "+1", "a=b"]


def method(line):
    return f"[[methods]]\n{line}\n"


def ogd(settings, more=""):
    return method(f'learner = {{ name = "OGD", {settings} }}\n{more}')


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("stpes = 5", "unknown key 'stpes'. Did you mean 'steps'?"),
        ("[problem]\nLoss = 'Hinge'", "problem: unknown key 'Loss'. Did you mean 'loss'?"),
        ("steps = 0", "steps: must be at least 1, got 0"),
        ("seeds = true", "seeds: must be a whole number, got true"),
        ("steps = ", "my.toml is not a TOML config"),
        ("", "holds no settings"),
        ("version = 5\nnovelty = 1", "has version 5"),
        ("loop = 'kernel'", "belongs under"),
        ("steps = 5\nepochs = 5", "keep one"),
        ("metric = 'accuracy!'", "Choose from gap, objective, accuracy"),
        ("[vary]\nrate = [1]", "no method's formula mentions 'rate'"),
        ("[defaults]\nbatchsize = 2", "Did you mean 'batch_size'?"),
        ("[defaults]\nbatch_size = 0\n" + method("learner = 'KT'") * 9, "defaults.batch_size: must be at least 1"),
        ("[defaults]\nbatch_size = 999\n" + method("learner = 'KT'"), "defaults: batch_size is 999"),
        ("[defaults]\nconversion = 'anytim'\n" + method("learner = 'KT'"), "defaults.conversion: unknown conversion"),
        ("[defaults]\nbatch_size = 2\n" + ogd("step_size = 1", "batch_size = 0"), "methods[1].batch_size: must be"),
        ("[problem]\ndataset = 'iris'", 'loss = "Multinomial"'),
        (method("learner = 'adam'"), "Did you mean 'optax.adam'?"),
        (method("learner = 'optax.adam'"), "needs learning_rate"),
        ("[methods]\nlearner = 'KT'", "double brackets"),
        ("[problem]\nloss = 'hing'", "unknown loss 'hing'. Did you mean 'Hinge'?"),
        ("[problem]\nlabel = 'y'", "name one with --data"),
        ("[problem]\nkind = 'portfolio'\nl2 = 1", "a portfolio takes no l2"),
        ("[problem]\nkind = 'portfolio'", "methods[1]: a portfolio needs a learner on the simplex"),
        ("[vary]\nD = [1]", "already have a variable 'D'"),
        (method("learner = 'AdaGard'"), "methods[1].learner: unknown learner 'AdaGard'. Did you mean 'AdaGrad'?"),
        (method("learner = 'OGD'"), "OGD needs step_size"),
        (method("learner = 'KT'") * 2, "two methods are called 'KT'"),
        (ogd("stepsize = 1"), "no setting 'stepsize'. Did you mean 'step_size'?"),
        (ogd("step_size = -1"), "step_size must be positive"),
        (ogd("step_size = true"), "must be a number"),
        (ogd("step_size = '1/G'"), "unknown variable 'G'"),
        (ogd("step_size = '1/l2'"), "comes to inf with l2 = 0"),
        (ogd("step_size = 'T.real'"), "a formula cannot hold 'T.real'"),
        (ogd("step_size = 1, domain = { name = 'Ball', radius = 't' }"), "domain.radius: this setting is fixed"),
        (ogd("step_size = 1", "conversion = 'accelerated'"), "OGD ignores them"),
        (ogd("step_size = 1", "certificate = 'FromRegret'"), "methods[1]: FromRegret is infinite"),
    ],
)
def test_a_bad_config_gets_a_short_message_and_writes_nothing(run, config, message):
    status, _, errors = run(config=config)
    assert status == 1 and message in errors and len(errors) < 300
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ('{ name = "OGD", step_size = "0.01*(50-t)" }', "is negative at t = 51"),
        ('{ name = "OGD", step_size = "1/(50-t)" }', "is inf at t = 50"),
        ('{ name = "OGD", step_size = 1e-60 }', "step_size: is beyond float32"),
        ('{ name = "AdaGradNorm", domain = { name = "Ball", radius = 1e300 } }', "radius: is beyond float32"),
        ('{ name = "Clipped", learner = ' * 400 + '"FreeGrad"' + " }" * 400, "more than 20 deep"),
        ('{ name = "Clipped", learner = ' * 30 + '"FreeGrad"' + " }" * 30, "more than 20 deep"),
        ('"KT"\n' + "#" * (1 << 20), "longer than a config may be"),
    ],
    ids=["negative", "infinite", "tiny", "huge", "400 deep", "30 deep", "long"],
)
def test_an_extreme_config_gets_a_short_message_and_leaves_nothing(run, learner, message):
    status, _, errors = run(config=f"[[methods]]\nlearner = {learner}\n")
    assert status == 1 and message in errors and len(errors) < 300
    assert [path.name for path in Path().iterdir()] == ["my.toml"]
