"""How calls find their tuning records."""

import os
import threading
import warnings

import numpy as np
import pytest

import oarlock as ol
from oarlock.builder import cache_root
from oarlock.op_registry import _native
from oarlock.op_registry.errors import BuildError
from oarlock.op_registry.library import open_library

HEADER = "# oarlock tuning 1\n"
X = np.ones(101, np.float32)
UNTUNED, PLAIN = [0, 32], [1, 9]

pytestmark = [pytest.mark.usefixtures("tuning_file"), pytest.mark.filterwarnings("error")]


def key(op, *args, **kwargs):
    arguments = _native.copy_arguments(op._handle, args, kwargs)
    return _native.tuning_key(op._handle, arguments, ol.get_num_threads())


def record(op, x=X, choice="plain@baseline tile=9", threads=1):
    return f"{key(op, x)} | {choice} | threads={threads} | 2.00x\n"


@pytest.fixture
def write(tuning_file):
    def write(content):
        aside = tuning_file.with_suffix(".new")
        aside.write_bytes(content if isinstance(content, bytes) else content.encode())
        aside.replace(tuning_file)
        _native.follow_tuning_file()

    return write


def test_a_record_serves_its_bucket_and_no_other(forms, write):
    write(HEADER + record(forms.which))
    ran = {n: forms.which(np.ones(n, np.float32)).tolist() for n in (63, 65, 101, 127, 129)}
    assert ran == {63: UNTUNED, 65: PLAIN, 101: PLAIN, 127: PLAIN, 129: UNTUNED}
    assert forms.which.explain(X) == (
        "plain@baseline",
        {"tile": 9},
        1,
        "tuned on this device, with a gain of 2.00x",
    )
    assert forms.which.explain(X[:3]).reason.endswith("it has no record for x=f32[4]")
    assert forms.which.using("default")(X).tolist() == UNTUNED
    write(HEADER)
    assert forms.which(X).tolist() == UNTUNED


def test_the_key_holds_source_device_thread_cap_and_dtype(forms, write):
    fields = record(forms.which).split(" | ")
    assert fields[2] == f"{_native.cpu_model()} {_native.cpu_targets()[0]}".strip()
    for index, other, why in [
        (0, "forms.other", "the op has no record"),
        (1, "0123", "another version of its source"),
        (2, "Other CPU avx2", "other devices"),
        (3, "cap=999", "other thread caps"),
        (4, "x=f64[128]", "no record for x=f32[128]"),
    ]:
        write(HEADER + " | ".join([*fields[:index], other, *fields[index + 1 :]]))
        assert forms.which(X).tolist() == UNTUNED
        assert why in forms.which.explain(X).reason


def test_a_change_of_the_thread_cap_is_a_miss(forms, write, set_threads):
    set_threads(3)
    write(HEADER + record(forms.which, threads=2))
    assert forms.which.explain(X).threads == 2
    set_threads(2)
    assert forms.which(X).tolist() == UNTUNED


def test_a_thousand_lengths_make_a_dozen_keys(forms):
    assert len({key(forms.reverse, np.empty(n, np.float32)) for n in range(1, 1001)}) == 11


def test_the_attributes_that_matter_are_in_the_key(forms):
    def call(op, *args, **kwargs):
        return key(op, *args, **kwargs).rpartition(" | ")[2]

    assert call(forms.attributes, "relu", [3, 17], gains=[9.0]) == "mode=relu sizes=[3,32]"
    assert call(forms.attributes, limit=1000) == "mode=none sizes=[1,2] limit=1024"
    assert call(forms.affine, X, X, shift=2) == "x=f32[128] weight=f32[128]"
    assert call(forms.convert, X, "f64") == "x=f32[128] to=f64"
    assert call(forms.flatten_all, [X] * 3) == "xs=f32[128]*4 ys=f32[128]*4"
    assert call(forms.fails, "a | b\né") == "how=a%20%7C%20b%0A%C3%A9"
    assert call(forms.which, X[:6]) == "x=f32[8] if:even"
    noisy = ol.define("noisy(x: f32[n], seed: int) -> ()", lambda x, seed: None)
    assert key(noisy, X, 1) == key(noisy, X, 2)


def test_more_keys_than_the_memo_holds_each_find_their_own_record(forms, write):
    calls = [{"sizes": [i % 16, i // 16 % 16, i // 256]} for i in range(2000)]
    tuned = (
        f"{key(forms.attributes, **x)} | views@baseline | threads=1 | 2.00x\n" for x in calls[::2]
    )
    write(HEADER + "".join(tuned))
    for _ in range(2):
        chosen = [forms.attributes.explain(**x).variant == "views@baseline" for x in calls]
        assert chosen == [True, False] * 1000


@pytest.mark.parametrize(
    ("choice", "x", "why"),
    [
        ("gone@baseline", X, "there is no such variant"),
        ("plain@riscv", X, "no target riscv"),
        ("plain@baseline tile=8", X, "no knob value tile=8"),
        ("plain@baseline size=9", X, "no knob value size=9"),
        ("even@baseline", X, "does not take this call"),
        ("plain@baseline", X.astype(np.float64), "no kernel for these dtypes"),
    ],
)
def test_a_record_that_no_longer_fits_is_ignored(forms, write, choice, x, why):
    write(HEADER + record(forms.which, x, choice))
    assert forms.which(x).tolist() == UNTUNED
    assert why in forms.which.explain(x).reason


def test_a_target_that_cannot_be_built_is_tried_once(forms, write):
    asked = []

    def locate(target):
        asked.append(target)
        if target == "second":
            raise BuildError("no compiler\nand more")
        return ol.builder.build([(forms._origin, _native.cpu_targets()[0])])[0]

    op = open_library("partial", ["first", "second"], locate, fingerprint="f").which
    write(HEADER + record(op, choice="plain@second"))
    assert op(X).tolist() == op(X).tolist() == UNTUNED
    assert op.explain(X).reason.endswith("no compiler")
    assert asked == ["first", "second"]


DAMAGE = {
    "truncated": lambda text: text[:-3],
    "halved": lambda text: text[: len(text) // 2],
    "header cut": lambda text: text[:9],
    "no header": lambda text: text.partition(b"\n")[2],
    "garbled": lambda text: text[:40] + b"\xff\x00" + text[42:],
    "random": lambda text: np.random.default_rng(0).bytes(4096),
    "conflict": lambda text: text + b"<<<<<<< HEAD\n",
    "no threads": lambda text: text.replace(b"threads=1", b"threads=0"),
    "huge knob": lambda text: text.replace(b"tile=9", b"tile=" + b"9" * 30),
    "future": lambda text: text.replace(b"tuning 1", b"tuning 2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_future_file_is_one_warning_and_a_miss(forms, write, tuning_file, damage):
    with warnings.catch_warnings(record=True, action="always") as caught:
        write(DAMAGE[damage]((HEADER + record(forms.which)).encode()))
        again = ol.load(forms._origin.sources, flags=forms._origin.flags)
        assert forms.which(X).tolist() == again.which(X).tolist() == UNTUNED
        assert str(tuning_file) in forms.which.explain(X).reason
    [warning] = caught
    assert str(tuning_file) in str(warning.message)
    assert ("version 2" if damage == "future" else "damaged") in str(warning.message)


def test_a_folder_or_a_vast_file_is_a_warning(tuning_file):
    with tuning_file.open("wb") as file:
        file.truncate(65 << 20)
    with pytest.warns(UserWarning, match="larger than 64 MiB"):
        _native.follow_tuning_file()
    tuning_file.unlink()
    tuning_file.mkdir()
    with pytest.warns(UserWarning, match="not a regular file"):
        _native.follow_tuning_file()


def test_files_as_editors_and_cat_leave_them_are_followed(forms, write):
    first = (
        HEADER + record(forms.which, choice="plain@baseline tile=7") + record(forms.which, X[:3])
    )
    second = (
        HEADER + "\n# the later line wins\n" + record(forms.which).replace(" | ", "  |\t").strip()
    )
    write(f"\ufeff{first}\ufeff{second}".replace("\n", "\r\n"))
    assert forms.which(X).tolist() == forms.which(X[:3]).tolist() == PLAIN


def test_a_load_picks_up_another_file(forms, tmp_path, monkeypatch):
    (tmp_path / "pinned").write_text(HEADER + record(forms.which))
    monkeypatch.setenv("OARLOCK_TUNING", str(tmp_path / "pinned"))
    ol.load(forms._origin.sources, flags=forms._origin.flags)
    assert forms.which(X).tolist() == PLAIN


@pytest.mark.parametrize(
    "settings", [{"OARLOCK_CACHE": "~/a"}, {"XDG_CACHE_HOME": "/b"}, {"HOME": "/c"}], ids=str
)
def test_the_usual_file_is_in_the_builders_cache(monkeypatch, settings):
    for name in ("OARLOCK_TUNING", "OARLOCK_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert os.fsdecode(_native.tuning_path()) == os.path.join(cache_root(), "tuning.txt")


def test_records_can_change_under_running_calls(forms, write):
    seen, done = set(), threading.Event()

    def call():
        while not done.is_set():
            seen.add(tuple(forms.which(X).tolist()))

    callers = [threading.Thread(target=call) for _ in range(2)]
    for caller in callers:
        caller.start()
    try:
        for tile in [7, 9] * 20:
            write(HEADER + record(forms.which, choice=f"plain@baseline tile={tile}"))
            assert forms.which(X).tolist() == [1, tile]
    finally:
        done.set()
        for caller in callers:
            caller.join()
    assert seen <= {(0, 32), (1, 7), (1, 9)}
