import itertools
import shutil
import sys
import threading
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from driver.problem import DATA, ROWS, X0, X, Y, assert_same_bits, length, loss, method, stop_after
from hypothesis import given
from hypothesis import strategies as st

import o2bjax as o2b
from o2bjax.driver.readers import _memmap, _window

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WATCHED = {"batch_size": 4, "record": length, "record_at": [2, 9], "regret": True}


@pytest.fixture(autouse=True, scope="module")
def windows_of_twelve_rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_window, "WINDOW_BYTES", 12 * 24)
        patch.setattr(_memmap, "WINDOW_BYTES", 12 * 24)
        yield


@pytest.fixture
def mapped(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return np.load(tmp_path / "x.npy", mmap_mode="r"), Y


def batches(size, first=0, last=ROWS):
    return ((X[i : min(i + size, last)], Y[i : min(i + size, last)]) for i in range(first, last, size))


def drive(data, **options):
    return o2b.drive(loss, X0, data, method(), **options)


def in_memory(steps, **options):
    return o2b.minimize(loss, X0, DATA, method(), steps=steps, **{"sampling": "sequential"} | options)


@pytest.mark.parametrize("size", [1, 7, ROWS])
def test_a_stream_equals_a_sequential_pass_however_it_is_chunked(size):
    assert_same_bits(drive(batches(size)), in_memory(ROWS))
    # 101 rows make 25 batches of 4, and one row that the first three complete.
    assert_same_bits(drive(batches(size), **WATCHED), in_memory(26, **WATCHED))


@given(cuts=st.lists(st.integers(0, ROWS), max_size=12))
def test_uneven_and_empty_batches_change_nothing(cuts):
    pieces = zip(np.split(X, sorted(cuts)), np.split(Y.astype(np.float64), sorted(cuts)), strict=True)
    assert_same_bits(drive(pieces, **WATCHED), in_memory(26, **WATCHED))


def test_a_loader_may_reuse_its_buffer():
    class Loader:
        def __iter__(self):
            buffer = np.zeros((1, 5), np.float32), np.zeros(1, np.float32)
            for buffer[0][0], buffer[1][0] in zip(X, Y, strict=True):
                yield buffer

    assert_same_bits(drive(Loader(), **WATCHED), in_memory(26, **WATCHED))


def test_a_result_resumes_on_the_rows_that_follow():
    rows = batches(5)
    first = drive(rows, steps=40)
    assert_same_bits(drive(rows, resume=first), in_memory(ROWS))


def test_rows_or_steps_left_over_are_reported():
    with pytest.warns(RuntimeWarning, match="after 10 steps, leaving unused 4 rows"):
        assert_same_bits(drive(batches(7), steps=10), in_memory(10))
    with pytest.warns(RuntimeWarning, match="ended after 101 rows, so the run made 101 of 500 steps"):
        assert_same_bits(drive(batches(7), steps=500), in_memory(ROWS))


def test_the_next_window_is_read_meanwhile_and_no_more():
    taken, is_ahead = itertools.count(1), threading.Event()

    def endless():
        for batch in itertools.cycle(batches(1)):
            if next(taken) == 24:
                is_ahead.set()
            yield batch

    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="unused 23 rows"):
        patch.setattr(_window, "PATIENCE_SECONDS", 100)
        assert drive(endless(), callbacks=lambda result: is_ahead.wait(10)).step == 1
    assert next(taken) == 25
    assert "o2bjax stream" not in [thread.name for thread in threading.enumerate()]


def test_a_slow_stream_is_not_kept_waiting_for_a_full_window(monkeypatch):
    monkeypatch.setattr(_window, "PATIENCE_SECONDS", -1)
    was_used = threading.Semaphore(0)

    def answers():
        for batch in batches(1, last=30):
            yield batch
            assert was_used.acquire(timeout=10)

    assert_same_bits(drive(answers(), callbacks=lambda result: was_used.release()), in_memory(30))


def test_a_broken_stream_keeps_its_rows_and_carries_on_from_the_checkpoint(path):
    def broken():
        yield from batches(7, last=63)
        raise ConnectionError("the source went away")

    with pytest.raises(ConnectionError):
        drive(broken(), checkpoint=path, **WATCHED)
    seen = []
    assert_same_bits(drive(batches(3), checkpoint=path, callbacks=seen.append, **WATCHED), in_memory(26, **WATCHED))
    assert seen[0].step == 16
    assert_same_bits(drive(batches(ROWS), checkpoint=path, **WATCHED), in_memory(26, **WATCHED))


@pytest.mark.parametrize(
    "rows",
    [
        lambda: batches(5, first=40),
        lambda: batches(5, last=20),
        lambda: itertools.chain(batches(1, last=9), batches(1)),
        lambda: iter([(X, np.where(np.arange(ROWS) == 5, -Y, Y))]),
        lambda: iter([(X, np.where(np.arange(ROWS) == 38, -Y, Y))]),
    ],
    ids=["not rewound", "shorter", "reordered", "a label in an early window", "a label in the last window"],
)
def test_a_checkpoint_refuses_other_rows(path, rows):
    drive(batches(5), steps=40, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(o2b.CheckpointError, match="data"):
        drive(rows(), checkpoint=path)
    assert path.read_bytes() == before


def test_a_grid_shares_one_reading():
    grid = [method(0.05), method(0.3)]
    result = o2b.drive(loss, X0, batches(7), grid, seeds=1)
    np.testing.assert_array_equal(result.x[0, 0], in_memory(ROWS).x)
    assert not np.allclose(result.x[0], result.x[1])


@pytest.mark.parametrize(
    "option",
    [
        {"sampling": "iid"},
        {"sampling": "shuffle"},
        {"key": jax.random.key(0)},
        {"seeds": 2},
        {"certificate": o2b.certificates.LowerModel()},
        {"tolerance": 0.1},
        {"record_at": 5},
        {"batch_size": 0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_an_iterator_cannot_do_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        drive(batches(7), **option)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([], "no rows"),
        ([DATA, (X[:, :4], Y)], r"batch 2 of data has rows of shape \(4,\)"),
        ([DATA, (X, Y[1:])], "batch 2 .* same number of rows"),
        ([DATA, {"x": X, "y": Y}], "batch 2 of data is laid out"),
        ([DATA, (X, Y + 1j)], "batch 2 of data holds complex"),
        ([(X[0], Y[0])], "batch 1 .* one row an example"),
    ],
)
def test_a_faulty_batch_is_named(pieces, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drive(iter(pieces))


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "batch_size"), [("sequential", 1), ("iid", 4)])
def test_a_memory_map_gives_the_result_of_minimize(mapped, path, sampling, batch_size):
    options = {"sampling": sampling, "batch_size": batch_size, "key": jax.random.key(1)}
    drive(mapped, steps=250, checkpoint=path, callbacks=stop_after(17), **options)
    assert_same_bits(drive(mapped, steps=250, checkpoint=path, **options), in_memory(250, **options))
    with pytest.raises(o2b.CheckpointError, match="different data"):
        drive((mapped[0], -Y), steps=250, checkpoint=path, **options)


def test_a_checkpoint_notices_any_row_of_a_file(tmp_path, path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(10 * ROWS, 5))
    run = lambda: drive((rows, np.tile(Y, 10)), steps=3, sampling="sequential", checkpoint=path)
    rows[:] = np.tile(X, (10, 1))
    first = run()
    for row in 1, 502, len(rows) - 2:
        rows[row, 4] += 1
        with pytest.raises(o2b.CheckpointError, match="different data"):
            run()
        rows[row, 4] -= 1
    assert_same_bits(run(), first)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("kind", ["memmap", "iterator"])
def test_a_stored_checkpoint_of_a_stream_carries_on(kind, version, mapped, path):
    """Each sample was saved after 40 sequential steps, and version 3 by release 0.2.0. Never write one again."""
    shutil.copy(Path(__file__).with_name(f"{kind}-v{version}.safetensors"), path)
    options, seen = {"steps": ROWS, "sampling": "sequential", "checkpoint": path}, []
    with warnings.catch_warnings(action="ignore"):  # The sample may come from other releases.
        with pytest.raises(o2b.CheckpointError, match="data"):
            drive((mapped[0], -Y) if kind == "memmap" else batches(5, first=1), **options)
        result = drive(mapped if kind == "memmap" else batches(5), callbacks=seen.append, **options)
        assert_same_bits(drive(mapped if kind == "memmap" else batches(5), **options), result)
    assert seen[0].step == 41
    np.testing.assert_allclose(result.x, in_memory(ROWS).x, atol=1e-6)


def test_what_a_memory_map_cannot_do_is_refused(mapped):
    with pytest.raises(ValueError, match=r"LowerModel .* in memory"):
        drive(mapped, steps=5, sampling="sequential", certificate=o2b.certificates.LowerModel())
    with pytest.raises(ValueError, match="sampling must be one of"):
        drive(mapped, steps=5, sampling="random")
    with pytest.raises(ValueError, match="needs a key"):
        drive(mapped, steps=5)


def test_edits_to_a_copy_on_write_map_are_kept(tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros_like(X))
    edited = np.load(tmp_path / "zeros.npy", mmap_mode="c")
    edited[:] = X
    assert_same_bits(drive((edited, Y), steps=250, sampling="sequential"), in_memory(250))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_pages_do_not_stay_resident(tmp_path, monkeypatch):
    for module in _window, _memmap:
        monkeypatch.setattr(module, "WINDOW_BYTES", 1 << 20)
    np.save(tmp_path / "large.npy", np.ones((1 << 14, 1024), np.float32))
    rows, resident = np.load(tmp_path / "large.npy", mmap_mode="r"), []

    def measure(result=None):
        entry = Path("/proc/self/smaps").read_text().split(str(tmp_path / "large.npy"))[1]
        resident.append(int(entry.split("Rss:")[1].split()[0]) * 1024)

    rows[:, 0].sum()
    measure()
    _memmap.release_pages(rows)
    options = {"steps": 64, "batch_size": 256, "sampling": "sequential"}
    o2b.drive(lambda w, row: w * row.sum(), 0.0, rows, method(), **options)
    measure()
    assert resident[0] >= rows.nbytes > 10 * resident[1]
