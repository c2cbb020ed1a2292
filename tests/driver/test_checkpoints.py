import errno
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from driver import long_run
from driver.problem import GRID, PLAIN, WATCHED, X0, X, Y, assert_same_bits, length, loss, method, stop_after
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import o2bjax as o2b
from o2bjax.driver._checkpoint import Checkpoint
from o2bjax.driver._fingerprint import _code_digests
from o2bjax.engine import Options, plan_run
from o2bjax.engine.data import as_source

HERE = Path(__file__).parent


def saved_step(path):
    return int(load_file(path)["progress.state.step"].flat[0])


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_carries_on_to_the_same_bits(path):
    command, environment = (
        [sys.executable, long_run.__file__, path],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            reached = next(step for step in map(int, child.stdout) if step > 5000)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    saved, seen = saved_step(path), []
    result = o2b.drive(**WATCHED, steps=long_run.STEPS, checkpoint=path, callbacks=seen.append)
    assert reached <= saved == seen[0].step - 1
    assert_same_bits(result, o2b.minimize(**WATCHED, steps=long_run.STEPS))
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("runs", [{"key": jax.random.key(0)}, {"seeds": 2}], ids=["run", "sweep"])
def test_a_start_function_is_recognised_by_what_it_computes(runs, path):
    def run(scale, steps, **options):
        start, method = lambda key: scale * jax.random.normal(key, (2,)), o2b.classic(o2b.learners.OGD(0.1))
        return o2b.drive(lambda x, _: x @ x, start, None, method, steps=steps, **runs, **options)

    run(1.0, 3, checkpoint=path)
    np.testing.assert_array_equal(run(1.0, 6, checkpoint=path).x, run(1.0, 6).x)
    with pytest.raises(o2b.CheckpointError, match="different starts"):
        run(2.0, 6, checkpoint=path)


def test_ctrl_c_saves_the_last_chunk(single_steps, path):
    def interrupt(result):
        if result.step == 7:
            signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        o2b.drive(**WATCHED, steps=50, checkpoint=path, callbacks=interrupt)
    assert saved_step(path) == 7
    assert_same_bits(o2b.drive(**WATCHED, steps=50, checkpoint=path), o2b.minimize(**WATCHED, steps=50))


@pytest.mark.parametrize("tolerance", [None, 0.015])
def test_a_finished_run_is_returned_without_another_step(path, tolerance):
    first, seen = o2b.drive(**WATCHED, steps=50_000, tolerance=tolerance, checkpoint=path), []
    again = o2b.drive(**WATCHED, steps=50_000, tolerance=tolerance, checkpoint=path, callbacks=seen.append)
    assert_same_bits(again, first)
    assert not seen


@pytest.mark.slow
def test_a_sweep_carries_on(single_steps, path):
    arguments = GRID | {"steps": 30}
    o2b.drive(**arguments, checkpoint=path, callbacks=stop_after(11))
    assert_same_bits(o2b.drive(**arguments, checkpoint=path), o2b.sweep(**arguments))
    with pytest.raises(o2b.CheckpointError, match="different seeds"):
        o2b.drive(**arguments | {"seeds": [0, 1, 5]}, checkpoint=path)


def test_more_steps_extend_a_run_unless_they_move_its_records(path):
    o2b.drive(**PLAIN, steps=100, checkpoint=path)
    assert_same_bits(o2b.drive(**PLAIN, steps=300, checkpoint=path), o2b.minimize(**PLAIN, steps=300))
    with pytest.raises(o2b.CheckpointError, match="is at step 300, past"):
        o2b.drive(**PLAIN, steps=200, checkpoint=path)
    path.unlink()
    o2b.drive(**WATCHED, steps=100, checkpoint=path)
    with pytest.raises(o2b.CheckpointError, match="has records at the steps"):
        o2b.drive(**WATCHED, steps=300, checkpoint=path)


@pytest.mark.parametrize(
    "change",
    [
        {"method": method(0.06)},
        {"method": o2b.anytime(method().learner)},
        {"data": (X, np.where(np.arange(len(Y)) == 57, -Y, Y))},
        {"key": jax.random.key(2)},
        {"x0": X0 + 1},
        {"batch_size": 2},
        {"sampling": "shuffle"},
        {"regret": True},
        {"loss": lambda w, example: 2 * loss(w, example)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_runs_checkpoint_is_refused_and_kept(path, change):
    o2b.drive(**PLAIN, steps=10, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(o2b.CheckpointError, match=f"another run, with a different {next(iter(change))}\\. "):
        o2b.drive(**PLAIN | change, steps=10, checkpoint=path)
    assert path.read_bytes() == before


def test_functions_are_known_by_what_they_compute():
    def digests(penalty, decay_steps):
        penalised = lambda w, example: loss(w, example) + penalty * w @ w
        scheduled = method(optax.cosine_decay_schedule(0.1, decay_steps))
        return [digest for _, digest in sorted(_code_digests(plain.replace(loss=penalised), scheduled, X0).items())]

    plain = plan_run(loss, X0, as_source((X, Y), 1, "iid"), method(), jax.random.key(0), Options(steps=1)).program
    assert digests(0.1, 100) == digests(0.1, 100)
    assert np.not_equal(digests(0.1, 100), digests(0.2, 100)).tolist() == [True, False]
    assert np.not_equal(digests(0.1, 100), digests(0.1, 200)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:40], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: b"step,x\n1,2\n", "not an o2bjax checkpoint"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "checksum"),
        (lambda content: content.replace(b"batch_size", b"batch_sizf"), "checksum"),
        (lambda content: content.replace(b'"version":"4"', b'"version":"5"'), "version 5.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused_and_kept(path, damage, message):
    o2b.drive(**PLAIN, steps=10, checkpoint=path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(o2b.CheckpointError, match=f"{path.name}.*{message}"):
        o2b.drive(**PLAIN, steps=20, checkpoint=path)
    assert path.read_bytes() == damaged


def test_other_things_at_the_path_are_refused(path):
    save_file({"weights": X0}, path)
    with pytest.raises(o2b.CheckpointError, match="other kind of safetensors file"):
        o2b.drive(**PLAIN, steps=10, checkpoint=path)
    with pytest.raises(o2b.CheckpointError, match="is a folder"):
        o2b.drive(**PLAIN, steps=10, checkpoint=path.parent)
    with pytest.raises(FileNotFoundError, match=r"cannot write .*missing"):
        o2b.drive(**PLAIN, steps=10**9, checkpoint=path.parent / "missing" / "run")


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_full_disk_leaves_the_earlier_checkpoint_and_nothing_else(path, monkeypatch, has_unnamed_files):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    o2b.drive(**PLAIN, steps=10, checkpoint=path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"{path.name}: No space left on device"):
        o2b.drive(**PLAIN, steps=20, checkpoint=path)
    assert (saved_step(path), os.listdir(path.parent)) == (10, [path.name])


@jax.custom_jvp
def steep(x):
    return x


steep.defjvps(lambda tangent, answer, x: 2 * tangent)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda w: w[0:2].sum(), lambda w: w[1:3].sum()),
        (lambda w: jnp.outer(w, w + 1).sum(axis=0)[0], lambda w: jnp.outer(w, w + 1).sum(axis=1)[0]),
        (lambda w: w.astype(jnp.float16).sum(), lambda w: w.astype(jnp.bfloat16).sum()),
        (lambda w: jnp.pad(w, (1, 0))[2], lambda w: jnp.pad(w, (0, 1))[2]),
        (lambda w: (w[0] + 1, w[0] * 2)[0], lambda w: (w[0] + 1, w[0] * 2)[1]),
        (
            lambda w: w.at[X0.astype(int) + 9].get(mode="clip")[0],
            lambda w: w.at[X0.astype(int) + 9].get(mode="fill")[0],
        ),
        (lambda w: w.sum(), lambda w: steep(w.sum())),
    ],
    ids=["slice", "axis", "dtype", "padding", "output", "mode", "derivative"],
)
def test_any_change_of_the_traced_loss_changes_its_digest(first, second):
    plain = plan_run(loss, X0, as_source((X, Y), 1, "iid"), method(), jax.random.key(0), Options(steps=1)).program
    digests = [_code_digests(plain.replace(loss=lambda w, _, f=f: f(w)), method(), X0) for f in (first, first, second)]
    assert digests[0] == digests[1] != digests[2]


def test_unusual_leaves_survive(path):
    tree = {"half": jnp.arange(3, dtype=jnp.bfloat16), "key": jax.random.key(5), "transposed": X.T, "empty": X[:0]}
    file = Checkpoint(path, {})
    file.save(tree, "")
    loaded = file.unpack(file.read(), tree)
    assert_same_bits(loaded, tree)


@pytest.mark.parametrize("version", ["1", "2", "3", "4"])
def test_every_version_of_a_checkpoint_still_opens(path, version):
    """Each sample was written by `drive(**WATCHED, steps=2000)`, stopped at step 1100. Never write it again."""
    shutil.copy(HERE / f"checkpoint-v{version}.safetensors", path)
    with safe_open(path, "numpy") as file:
        assert (file.metadata()["version"], saved_step(path)) == (version, 1100)
    seen = []
    with warnings.catch_warnings(action="ignore"):  # The sample may come from other releases.
        result = o2b.drive(**WATCHED, steps=2000, checkpoint=path, callbacks=seen.append)
    expected = o2b.minimize(**WATCHED, steps=2000)
    assert seen[0].step == 1101
    np.testing.assert_allclose(result.x, expected.x, atol=1e-5)
    np.testing.assert_allclose(result.history.values, expected.history.values, atol=1e-5)
    np.testing.assert_allclose(result.certificate.gap, expected.certificate.gap, atol=1e-5)


def own_certificate(scale):
    class Own(o2b.certificates.Monitor):
        needs_epochs = covers_penalty = True

        def terms(self, run, round_):
            return scale * (round_.by_epoch.value + length(round_.fed))

        def report(self, run, totals):
            return o2b.certificates.Certificate(totals, "always")

    return Own()


def own_penalty(scale):
    class Own(o2b.penalties.L2):
        def on_leaves(self, x):
            return o2b.penalties.L2(scale * self.strength).on_leaves(x)

    return Own(0.1)


@pytest.mark.parametrize(("argument", "make"), [("certificate", own_certificate), ("penalty", own_penalty)])
def test_a_users_class_is_known_by_what_it_computes(path, argument, make):
    options = PLAIN | {"sampling": "shuffle", "penalty": o2b.penalties.L2(0.1), "checkpoint": path}
    o2b.drive(**options | {argument: make(1.0)}, steps=10)
    assert o2b.drive(**options | {argument: make(1.0)}, steps=20).step == 20
    with pytest.raises(o2b.CheckpointError, match=f"with a different {argument}\\. "):
        o2b.drive(**options | {argument: make(2.0)}, steps=30)
