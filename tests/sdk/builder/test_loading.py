import dataclasses
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock.op_registry import _native
from oarlock.op_registry.introspection import origin_of

several_targets = pytest.mark.skipif(len(_native.cpu_targets()) < 2, reason="has one CPU target")


def test_old_handles_keep_old_code_while_threads_call_them(shop):
    prelude = "inline double once(double x) { static double kept = x; return kept; }"
    old = ol.load(shop.op("once(1)", prelude))
    seen, done = {shop.value(old)}, threading.Event()

    def call():
        while not done.wait(0.001):
            seen.add(shop.value(old))

    thread = threading.Thread(target=call)
    thread.start()
    try:
        new = ol.load(shop.op("once(2)", prelude))
        assert shop.value(new) == 2
    finally:
        done.set()
        thread.join()
    assert seen == {1}
    assert ol.registry["op.value"] is new.value


def test_one_stem_in_two_folders_and_results_that_outlive_their_library(shop):
    first, second = (ol.load(shop.op(n, name=f"{n}/op.cc")) for n in (1, 2))
    assert shop.value(second) == 2
    y = first.value(np.ones(3))
    del first, second
    gc.collect()
    assert y.tolist() == [1, 1, 1]


def test_odd_paths_crlf_a_bom_and_the_c_locale(shop):
    folder = "a b$c:d'e\"f#g|中文"
    shop.write(f"{folder}/my op.h", "#define VALUE 3\r\n")
    text = "\ufeff// 注释 é\n" + shop.text("VALUE", '#include "my op.h"')
    source = shop.write(f"{folder}/我的-op v1.2.CC", text.replace("\n", "\r\n"))
    code = "library = ol.load(sys.argv[1]); show(library); show(ol.load(sys.argv[1]))\n"
    code += "print(ascii(library.value.name), library.value.name in ol.registry)"
    shop.watch_compiler()
    output = shop.run(code, source, LC_ALL="C", OARLOCK_CACHE=str(source.with_name("cache")))
    assert output.splitlines() == ["3.0", "3.0", ascii("我的-op v1.2.value") + " True"]
    assert shop.compiles == 1


@pytest.mark.parametrize("compiler", ["clang++", "ccache g++"])
def test_other_compilers_build_and_notice_headers(shop, monkeypatch, compiler):
    if not all(map(shutil.which, compiler.split())):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("CCACHE_DIR", str(shop.folder / "ccache"))
    source = shop.op("VALUE", '#define NAME "v #$.h"\n#include NAME')
    for value in (1, 2):
        shop.write("v #$.h", f"#define VALUE {value}")
        assert shop.value(ol.load(source, flags=["-Werror"], libraries=["m"])) == value


def test_a_failed_build_is_not_remembered(shop, monkeypatch):
    monkeypatch.setenv("CXX", str(shop.folder / "watched-c++"))
    with pytest.raises(ol.BuildError, match=r"not found.*CXX.*watched-c\+\+"):
        ol.load(shop.op())
    shop.watch_compiler()
    assert shop.value(ol.load(shop.op())) == 1


def test_a_compile_error_starts_with_the_compilers_first(shop):
    source = shop.op("first_unknown + second_unknown", '#warning "a warning comes before it"')
    with pytest.raises(ol.BuildError) as caught:
        ol.load(source)
    first_line = str(caught.value).splitlines()[0]
    assert first_line.startswith(f"{source}:4:") and "first_unknown" in first_line
    assert "ninja" not in str(caught.value) and "FAILED" not in str(caught.value)


def test_an_undefined_symbol_is_a_link_error(shop):
    with pytest.raises(ol.BuildError, match=r"^.*undefined.*missing"):
        ol.load(shop.op("missing()", "double missing();"))


def test_inline_text_loads_and_its_errors_count_its_lines(shop, caplog):
    library = ol.load_inline(shop.text("K", '#warning "mind this"'), name="demo", flags="-DK=5")
    assert shop.value(library) == 5 and library.value.name == "demo.value"
    assert "mind this" in caplog.text
    shutil.rmtree(shop.cache)
    assert shop.value(library, "default@baseline") == 5
    with pytest.raises(ol.BuildError, match=r"^\S*demo\.cc:4:"):
        ol.load_inline(shop.text("unknown"), name="demo")


def test_several_sources_and_relative_paths_make_a_portable_recipe(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    shop.op("other() + A", '#include "a.h"\ndouble other();')
    shop.write("other.cpp", "#include <b.h>\ndouble other() { return B; }")
    shop.write("a/a.h", "#define A 1")
    shop.write("b/b.h", "#define B 2")
    library = ol.load(["op.cc", "other.cpp"], name="both", include_dirs=["a"], flags=["-I", "b"])
    monkeypatch.chdir("/")
    assert shop.value(library, "default@baseline") == 3
    recipe = origin_of(library)
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    assert builder.Recipe(**json.loads(json.dumps(dataclasses.asdict(recipe)))) == recipe
    names = sorted(map(os.path.basename, builder.own_files(library)))
    assert names == ["a.h", "b.h", "op.cc", "other.cpp"]


def test_vendor_libraries_link_and_a_changed_archive_relinks(shop):
    def vendor(name, value, *flags):
        path = shop.write(f"lib/{name}.cc", f"double {name}() {{ return {value}; }}")
        subprocess.run([*builder.compiler_command(), "-fPIC", path, *flags], check=True)

    lib = shop.folder / "lib"
    vendor("dynamic", 10, "-shared", "-o", lib / "libdynamic.so")
    source = shop.op("dynamic() + fixed()", "double dynamic(); double fixed();")
    for value in (1, 2):
        vendor("fixed", value, "-c", "-o", lib / "fixed.o")
        subprocess.run(["ar", "rcs", lib / "fixed.a", lib / "fixed.o"], check=True)
        library = ol.load(source, flags=[f"-L{lib}"], libraries=["dynamic", lib / "fixed.a"])
        assert shop.value(library) == 10 + value


def test_only_the_entry_is_exported_and_fast_math_stays_in_the_library(shop):
    source = shop.op("std::vector<double>(2, 1)[0]", "#include <vector>")
    library = ol.load(source, flags=["-ffast-math"])
    assert sys.float_info.min / 2 > 0
    [path] = builder.build([(origin_of(library), _native.cpu_targets()[0])])
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True)
    assert symbols.split() == ["oarlock_library_entry"]


@several_targets
def test_later_targets_never_come_from_other_contents(shop):
    shop.watch_compiler()
    header = shop.write("v.h", "#define VALUE 1")
    library = ol.load(shop.op("VALUE", '#include "v.h"'))
    assert shop.compiles == 1
    builder.require_unchanged(library)
    header.write_text("#define VALUE 2")
    with pytest.raises(ol.BuildError, match=r"v\.h has changed since op was loaded"):
        shop.value(library, "default@baseline")
    with pytest.raises(ol.BuildError, match="has changed"):
        builder.require_unchanged(library)

    header.write_text("#define VALUE 1")
    builder.build([(origin_of(library), "baseline")])
    header.write_text("#define VALUE 2")
    assert shop.value(library, "default@baseline") == 1


def test_the_fingerprint_follows_contents_and_flags_only(shop):
    def fingerprint(folder, newline="\n", extra="", flags=(), target=None):
        shop.write(f"{folder}/inc/wide.h", f"// {extra}{newline}")
        text = shop.text(1, '#ifdef __AVX2__\n#include "wide.h"\n#endif')
        source = shop.write(f"{folder}/op.cc", text.replace("\n", newline))
        recipe = builder.make_recipe(source, flags=[f"-I{source.parent}/inc", *flags])
        return builder.open_recipe(recipe, targets=target and [target])._handle.fingerprint

    first = fingerprint("a")
    assert fingerprint("b", newline="\r\n", target="baseline") == first
    assert fingerprint("a", extra="edited") != first
    assert fingerprint("a", flags=["-DX"]) != first


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("absent.cc", {}, FileNotFoundError, "absent.cc"),
        ([], {}, ValueError, "at least one"),
        (3, {}, TypeError, "int"),
        ("int x;\nint y;", {}, ValueError, "load_inline"),
        ("op.py", {}, ValueError, r"not a C\+\+ source"),
        ("op.cc", {"name": "a/b"}, ValueError, "cannot name"),
        ("op.cc", {"flags": [1]}, TypeError, "flags"),
        (".", {}, ValueError, "not a built library"),
        ("op.so", {"flags": ["-g"]}, ValueError, "already built"),
    ],
)
def test_bad_arguments_name_their_cause(shop, monkeypatch, source, options, error, message):
    monkeypatch.chdir(shop.folder)
    shop.op()
    shop.op(name="op.py")
    with pytest.raises(error, match=message):
        ol.load(source, **options)
