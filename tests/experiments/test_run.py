import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_diabetes

CONFIGS = Path(__file__).parents[2] / "configs"
SAMPLES = Path(__file__).parent / "samples"
# Every run on 442 rows of 10 features with these seeds shares one compilation.
SHORT = "--steps", 2000, "--seeds", 4, "--out", "out"


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_bytes(), parse_constant=pytest.fail)


def curve(folder="out"):
    return list(csv.DictReader(Path(folder, "curve.csv").read_text(encoding="utf-8").splitlines()))


def diabetes():
    features, target = load_diabetes(return_X_y=True, scaled=False)
    return (features - features.mean(0)) / features.std(0), target > np.median(target)


@pytest.mark.slow
def test_the_default_run_is_the_hinge_example(run):
    status, printed, _ = run("--steps", 2000)
    (out,) = Path("results").iterdir()
    assert status == 0 and "F(x*) = 0.5310156 and |x*| = 2.826" in printed
    assert (out / "convergence.png").read_bytes().startswith(b"\x89PNG")
    largest_norm = np.linalg.norm(diabetes()[0], axis=1).max()
    rows = curve(out)
    for row, last in zip(rows[:7], rows[7:], strict=True):
        bound = largest_norm * (2.826**2 / 10 + 10) / (2 * int(row["horizon"]) ** 0.5)
        assert float(row["bound"]) == pytest.approx(bound, rel=1e-3) and not last["bound"]
        assert 0 < float(row["gap_low"]) < float(row["gap"]) < float(row["gap_high"]) < float(row["regret"]) < bound
        assert float(row["gap_high"]) < float(last["gap_low"])


def assert_holds_all_of(frozen, fresh):
    if isinstance(frozen, dict):
        for key in frozen.keys() - {"versions", "accuracy"}:
            assert_holds_all_of(frozen[key], fresh[key])
    elif isinstance(frozen, list):
        for pair in zip(frozen, fresh, strict=True):
            assert_holds_all_of(*pair)
    else:
        assert fresh == (pytest.approx(frozen, rel=1e-3) if isinstance(frozen, float) else frozen)


def test_version_1_of_the_formats_still_holds(run):
    assert run(SAMPLES / "config-1.toml", "--out", "out")[0] == 0
    stored = (SAMPLES / "summary-1.json").read_text(encoding="utf-8")
    assert_holds_all_of(json.loads(stored.replace('"HiGHS"', '"solve"')), summary())
    assert ",".join(curve()[0]).startswith("method,varied,horizon,seeds,diverged,gap,gap_low,gap_high,regret,bound,")


@pytest.mark.slow
def test_files_give_the_result_of_the_same_rows(run):
    features, above = diabetes()
    dump_svmlight_file(features, above.astype(int), "rows.svm", zero_based=False)
    rows = [["ill" if y else "fine", *map(str, row)] for y, row in zip(above, features, strict=True)]
    Path("rows.csv").write_text("\n".join(";".join(row).replace(".", ",") for row in [["y", *"abcdefghij"], *rows]))
    gaps = []
    for out, arguments in {"a": (), "b": ("--data", "rows.svm"), "c": ("--data", "rows.csv", "--label", "y")}.items():
        _, _, notes = run(*SHORT, "--out", out, *arguments, config="horizons = 1")
        gaps.append(float(curve(out)[0]["gap"]))
    assert gaps == pytest.approx([gaps[0]] * 3, rel=1e-6)
    assert "'fine' counts as -1 and 'ill' as +1" in notes


@pytest.mark.parametrize(
    ("config", "content", "message"),
    [
        (None, None, "rows: cannot be read"),
        (None, "1 1:1\n2 1:2\n3 1:3\n", "needs two classes, but the labels have 3"),
        (None, "1 1:1\n-1 16000000:1\n" * 5, "134,217,728 because it holds them dense"),
        (None, "1 1:1e30\n-1 1:1\n", "too large for float32"),
        (None, "1 1:0\n-1 1:0\n", "comes to inf with D = 0"),
        ("problem.kind = 'portfolio'", "a,b\n1.01,0.99\n1.02,-0.01\n", "column 'b' has -0.01 in data row 2"),
        ("problem.kind = 'portfolio'", "a,b\n101,99\n102,98\n", "a price over the one before"),
    ],
)
def test_a_bad_file_gets_a_message(run, config, content, message):
    if content is not None:
        Path("rows").write_text(content)
    status, _, errors = run("--data", "rows", config=config)
    assert status == 1 and message in errors


def test_divergence_is_reported_and_names_stay_text(run):
    name = r"=_$\no$"
    config = f"horizons = 1\nvary.size = [0.01, 1e38]\n[[methods]]\nname = '{name}'\n"
    config += "learner = { name = 'OGD', step_size = 'size' }"
    status, printed, errors = run(*SHORT, config=config)
    assert status == 0 and "4 of 4" in printed and f"runs of {name} diverged" in errors
    sound, diverged = curve()
    assert sound["method"] == "'" + name and float(sound["gap"]) > 0 and diverged["gap"] == ""
    assert summary()["methods"][0]["curve"][1]["diverged"] == 4
    status, _, errors = run(*SHORT, "--out", "all", config=config.replace("0.01, ", ""))
    assert status == 1 and "diverged" in errors and Path("all/convergence.png").exists()


@pytest.mark.slow
def test_nothing_is_called_a_bound_under_shuffling(run):
    run(*SHORT, config="horizons = 1\n[[methods]]\nsampling = 'shuffle'\nlearner = { name = 'OGD', step_size = 0.01 }")
    assert curve()[0]["bound"] == "" and float(curve()[0]["gap"]) > 0


@pytest.mark.parametrize("learner", ["OGD", "AdaGradNorm"])
def test_nothing_is_called_a_bound_on_the_last_iterate(run, learner):
    config = f"horizons = 1\nmethods = [{{ conversion = 'last_iterate', learner.name = '{learner}', "
    domain = "" if learner == "OGD" else ", learner.domain = { name = 'Ball', radius = 9 }"
    assert run(*SHORT, config=config + f"learner.step_size = 0.01{domain} }}]")[0] == 0
    assert curve()[0]["bound"] == "" and float(curve()[0]["regret"]) > 0


@pytest.mark.slow
def test_the_three_rates_have_their_slopes(run):
    run(CONFIGS / "rates.toml", "--steps", 2000, "--seeds", 30, "--out", "out")
    assert [method["slope"] for method in summary()["methods"]] == pytest.approx([-0.5, -1, -2], abs=0.1)
    assert all(float(row["gap"]) < float(row["bound"]) for row in curve())


@pytest.mark.slow
def test_the_best_portfolio_is_found_and_certified(run):
    Path("seesaw.csv").write_text("cash,seesaw,dud\n" + "1,2,0.9\n1,0.5,0.9\n" * 20)
    config = """
        problem.kind = "portfolio"
        players = [{ name = "EG", learner = { name = "ExponentiatedGradient", step_size = 0.05 } }]
        [[methods]]
        conversion = "accelerated"
        learner = { name = "OptimisticOGD", domain = "Simplex" }
        sampling = "exact"
        certificate = "LowerModel"
    """
    assert run("--data", "seesaw.csv", *SHORT, config=config)[0] == 0
    (found,) = summary()["methods"]
    assert found["x"] == pytest.approx([0.5, 0.5, 0], abs=1e-3)
    assert all(point["gap"] <= point["certificate"] for point in found["curve"])
    assert found["curve"][-1]["certificate"] < 0.01 and found["curve"][-1]["certificate_holds"] == "always"
    weights, expected = np.ones(3), 0.0
    for relatives in np.array([[1, 2, 0.9], [1, 0.5, 0.9]] * 20):
        growth = weights @ relatives / weights.sum()
        weights, expected = weights * np.exp(0.05 * relatives / growth), expected + np.log(growth)
    assert summary()["log_wealth"]["EG"] == pytest.approx(expected, abs=1e-4)
    assert summary()["log_wealth"]["Best constant portfolio"] == pytest.approx(20 * np.log(9 / 8))


@pytest.mark.slow
def test_regret_net_of_curvature_stays_under_its_bound(run):
    assert run(CONFIGS / "weights.toml", "--steps", 300, "--seeds", 4, "--out", "out")[0] == 0
    bounded = [row for row in curve() if row["bound"]]
    assert bounded and all(float(row["regret"]) <= float(row["bound"]) * 1.001 for row in bounded)
