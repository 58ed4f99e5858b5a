import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import oarlock as ol
from oarlock import builder
from oarlock.builder import cache, cache_writer
from oarlock.checker import saved_failures
from oarlock.op_registry import _native

LOAD = "show(ol.load(sys.argv[1]))"


def test_edits_rebuild_and_touches_do_not(shop, monkeypatch):
    shop.watch_compiler()
    shop.write("inc/outer.h", '#include "inner.h"')
    inner = shop.write("inc/inner.h", "#define VALUE 1")
    source = shop.op("VALUE", '#include "outer.h"')

    def load(*flags):
        library = ol.load(source, include_dirs=shop.folder / "inc", flags=flags)
        return shop.value(library), shop.compiles

    assert load() == (1, 1)
    source.touch()
    inner.touch()
    assert load() == (1, 1)
    before = inner.stat()
    inner.write_text("#define VALUE 2")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load() == (2, 2)
    inner.write_text("#define VALUE 1")
    assert load() == (1, 2)
    shop.write("outer.h", "#define VALUE 3")  # Hides inc/outer.h.
    assert load() == (3, 3)
    assert load("-O1") == (3, 4)
    monkeypatch.setenv("CXXFLAGS", "-O2")
    assert load() == (3, 5)
    shop.watch_compiler(before=": an upgrade")
    assert load() == (3, 6)


def test_a_changed_system_header_rebuilds(shop):
    source = shop.op("VALUE", "#include <v.h>")
    for value in (1, 2):
        header = shop.write("system/v.h", f"#define VALUE {value}")
        assert shop.value(ol.load(source, flags=["-isystem", str(header.parent)])) == value


def test_a_warm_load_starts_no_process_and_imports_no_build_tool(shop):
    source = shop.op()
    ol.load(source)
    code = "events = []; sys.addaudithook(lambda event, _: events.append(event))\n" + LOAD
    code += "\nprint({'subprocess.Popen', 'os.posix_spawn', 'os.fork', 'os.system'} & {*events})"
    code += "\nprint({'setuptools', 'ninja', 'hypothesis'} & {*sys.modules})"
    assert shop.run(code, source).split() == ["1.0", "set()", "set()"]
    assert shop.run(LOAD, source, PATH="") == "1.0"


def test_processes_that_start_cold_share_one_build(shop):
    shop.watch_compiler(before="sleep 1")
    source = shop.op()
    children = [shop.start(LOAD, source) for _ in range(4)]
    assert [child.communicate(timeout=300)[0] for child in children] == ["1.0\n"] * 4
    assert shop.compiles == 1


def test_a_killed_build_blocks_nothing(shop):
    shop.watch_compiler(after='while [ -e "$D/hold" ]; do touch "$D/held"; sleep 0.1; done')
    hold, source = shop.write("hold", ""), shop.op()
    child = shop.start(LOAD, source)
    try:
        while not (shop.folder / "held").exists():
            assert child.poll() is None
            time.sleep(0.02)
        child.send_signal(signal.SIGKILL)  # Its ninja and compiler live on.
        child.communicate()
    finally:
        hold.unlink()
    assert shop.run(LOAD, source) == "1.0"


@pytest.mark.parametrize("pattern", ["*.so", "build.json"])
def test_a_truncated_entry_is_rebuilt(shop, pattern):
    source = shop.op()
    builder.build([(builder.make_recipe(source), _native.cpu_targets()[0])])
    [path] = shop.cache.rglob(pattern)
    os.truncate(path, path.stat().st_size // 3)
    assert shop.value(ol.load(source)) == 1


@pytest.mark.parametrize("edited", ["op.cc", "v.h"])
def test_an_edit_during_the_build_poisons_nothing(shop, edited):
    shop.watch_compiler(after=f'if [ -e "$D/next" ]; then mv "$D/next" "$D/{edited}"; fi')
    shop.write("v.h", "#define VALUE 1")
    source = shop.op("VALUE * 1", '#include "v.h"')
    first = (shop.folder / edited).read_text()
    shop.write("next", first.replace(" 1", " 2"))
    assert shop.value(ol.load(source)) == 2
    shop.write(edited, first)
    assert shop.value(ol.load(source)) == 1


def test_threads_run_no_more_compilers_than_there_are_cpus(shop, monkeypatch):
    monkeypatch.setattr(_native, "usable_cpus", lambda: 1)
    shop.watch_compiler(before='mkdir "$D/only" || exit; sleep 0.2', after='rmdir "$D/only"')
    helper = shop.write("helper.cc", "")
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(ol.load, [shop.op(n, name=f"op{n}.cc"), helper]) for n in (1, 2)]
    assert [shop.value(load.result()) for load in loads] == [1, 2]


def test_a_read_only_cache_loads_when_warm_and_names_the_setting_when_cold(shop):
    # Root heeds a file's mode only without this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    if prefix and (not shutil.which("setpriv") or shop.run("", prefix=prefix)):
        pytest.skip("root needs setpriv to give up writing")
    warm, cold, home = shop.op(), shop.op(2, name="cold.cc"), shop.folder / "home"
    ol.load(warm)
    home.mkdir()
    paths = [home, shop.cache, *shop.cache.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        output = shop.run(
            f"{LOAD}; sys.stdout.flush(); ol.load(sys.argv[2])", warm, cold, prefix=prefix
        )
        assert output.startswith("1.0\n") and "OARLOCK_CACHE" in output.splitlines()[-1]
        output = shop.run(LOAD, warm, prefix=prefix, HOME=home, OARLOCK_CACHE="", XDG_CACHE_HOME="")
        assert "BuildError" in output and f"{home}/.cache/oarlock" in output
    finally:
        for path in paths:
            path.chmod(0o755)


def test_a_build_evicts_the_least_recently_used_but_nothing_recent(shop, monkeypatch):
    def store(n):
        return cache.store_file("data", bytes([n]) * 2**20)

    paths = [store(n) for n in range(4)]
    for n, path in enumerate(paths):
        os.utime(os.path.dirname(path), (1000 + n, 1000 + n))
    store(0)
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "2.5M")
    ol.load(shop.op())
    assert list(map(os.path.exists, paths)) == [True, False, False, True]
    cache_writer.trim(0)
    assert list(map(os.path.exists, paths)) == [True, False, False, False]

    foreign = shop.write("cache/notes.txt", "")
    cache_writer.clear()
    assert cache_writer.entries() == [] and foreign.exists()
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match="OARLOCK_CACHE_SIZE"):
        ol.load(shop.op(2))


def test_clearing_takes_what_is_ours_and_nothing_else(shop):
    digest = "0123456789abcdef" * 2
    [built] = builder.build([(builder.make_recipe(shop.op()), "baseline")])
    ours = [built, cache.store_file("inline.cc", b"text")]
    for name in ("repro_0123456789ab.py", "cpu-0-default@avx2.json"):
        ours.append(shop.write(f"cache/failures-1/op-{digest}/{name}", "1"))
    names = [
        "tuning.txt",
        f"builds-2024/nightly/{digest}/app",
        f"builds-1/nightly/{digest}/build.json",
        f"builds-1/files/{digest}/data.bin",
        f"builds-1/graphs/{digest}/mine.oarlock",
        "builds-1/.work/notes/todo.txt",
        "failures-1/notes.txt",
        f"failures-1/op-{digest}/repro_edited.py",
        os.path.join(os.path.dirname(built), "listing.s"),
    ]
    theirs = [shop.write(shop.cache / name, "mine") for name in names]
    theirs.append(shop.write(f"elsewhere/{digest}/build.json", "mine"))
    (shop.cache / f"builds-1/op-avx2-{digest}").symlink_to(shop.folder / "elsewhere")
    for path in theirs:
        os.utime(path.parent, (0, 0))
    cache_writer.clear()
    assert not any(map(os.path.exists, ours))
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)


def test_saved_failures_count_towards_the_cap(shop, monkeypatch):
    source = {"op": "value"}
    old = [saved_failures.write_script(source, {"n": n, "padding": "x" * 4000}) for n in range(3)]
    for n, path in enumerate(old):
        os.utime(path, (n, n))
    assert sum(entry.size_bytes for entry in cache_writer.entries()) > 12000
    monkeypatch.setenv("OARLOCK_CACHE_SIZE", "6K")
    monkeypatch.setattr(cache_writer, "TRIM_INTERVAL_SECONDS", -1)
    new = saved_failures.write_script(source, {})
    assert list(map(os.path.exists, [*old, new])) == [False, False, True, True]


def test_a_library_for_onnx_runtime_is_never_evicted(shop):
    path = ol.onnxruntime_library(ol.load(shop.op()))
    cache_writer.clear()
    assert os.path.exists(path) and cache_writer.entries() == []
