import json
import os
import platform
import shutil
import subprocess

import pytest

import oarlock as ol
from oarlock import builder
from oarlock.builder import prebuilt
from oarlock.op_registry import _native


def by_hand(source, *flags):
    output = source.with_suffix(".so")
    includes = [f"-I{ol.get_include()}"]
    command = [*builder.compiler_command(), "-std=c++17", "-shared", "-fPIC", *includes, *flags]
    subprocess.run([*command, source, "-o", output], check=True)
    return output


def test_a_built_library_moves_and_loads_without_a_compiler(shop, monkeypatch):
    source = shop.op(7)
    fingerprint = ol.load(source)._handle.fingerprint
    prebuilt.write_libraries([(builder.make_recipe(source), str(shop.folder / "out"))])
    folder = (shop.folder / "out").rename(shop.folder / "moved")
    source.unlink()
    monkeypatch.setenv("CXX", "absent-c++")
    monkeypatch.setenv("OARLOCK_CACHE", f"{os.devnull}/cache")

    library = ol.load(folder)
    assert library.value.variants == [f"default@{target}" for target in _native.cpu_targets()]
    assert {shop.value(library, variant) for variant in library.value.variants} == {7}
    assert library._handle.fingerprint == fingerprint
    single = ol.load(folder / "op.baseline.so")
    assert (single.value.name, single.value.variants) == ("op.value", ["default@baseline"])

    manifest = folder / "op.oarlock.json"
    text = manifest.read_text()
    manifest.write_text(json.dumps({**json.loads(text), "version": 99}))
    with pytest.raises(ol.BuildError, match="format version 99"):
        ol.load(folder)
    manifest.write_text(text[:30])
    with pytest.raises(ol.BuildError, match="damaged"):
        ol.load(folder)


@pytest.mark.parametrize("writable_cache", [True, False])
def test_a_replaced_file_gives_new_code(shop, monkeypatch, writable_cache):
    path, other = (by_hand(shop.op(n, name=f"op{n}.cc")) for n in (1, 2))
    if not writable_cache:
        monkeypatch.setenv("OARLOCK_CACHE", f"{os.devnull}/cache")
    old = ol.load(path)
    shutil.copyfile(other, path)
    assert (shop.value(ol.load(path)), shop.value(old)) == (2, 1)


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=pytest.mark.exhaustive)])
def test_a_built_library_names_no_folder_and_takes_its_libraries_along(shop, monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    inner = shop.shared("maker/a/libdeep.so", "double deep() { return 3; }")
    text = "double deep(); double near() { return deep(); }"
    outer = shop.shared("maker/b/libnear.so", text, inner, f"-Wl,-rpath,{inner.parent}")
    shop.write(
        "maker/inc/v.h", "#include <cassert>\ninline int two(int n) { assert(n); return 2; }"
    )
    source = shop.op("near() * two(x.size())", "#include <v.h>\ndouble near();", "maker/op.cc")
    flags = ["-g", f"-I{shop.folder}/maker/inc", f"-Wl,-rpath,{outer.parent}"]
    recipe = builder.make_recipe(source, flags=flags, libraries=[outer])
    prebuilt.write_libraries([(recipe, str(out := shop.folder / "out"))])
    shutil.rmtree(shop.folder / "maker")
    for file in out.iterdir():
        for folder in (shop.folder, ol.get_include()):
            assert os.fsencode(folder) not in file.read_bytes(), file.name
    code = """
import pathlib
library = ol.load(sys.argv[1])
for file in pathlib.Path(sys.argv[1]).iterdir():
    file.write_bytes(b"")
show(library)
"""
    child = shop.start(code, out.rename(shop.folder / "moved"))
    assert (child.communicate()[0].strip(), child.returncode) == ("6.0", 0)


@pytest.mark.parametrize(("stem", "is_direct"), [("iomp5", True), ("big", False)])
def test_a_packages_library_stays_behind_and_is_found_where_it_is_installed(shop, stem, is_direct):
    packaged = shop.shared(f"maker/site-packages/big/lib{stem}.so", "double big() { return 3; }")
    text = "double big(); double own() { return big(); }"
    own = shop.shared("maker/libown.so", text, packaged, f"-Wl,-rpath,{packaged.parent}")
    name, library = ("big", packaged) if is_direct else ("own", own)
    recipe = builder.make_recipe(shop.op(f"{name}()", f"double {name}();"), libraries=[library])
    prebuilt.write_libraries([(recipe, str(out := shop.folder / "out"))])
    assert [file.name for file in out.glob("lib*")] == ([] if is_direct else ["libown.so"])
    assert not any(os.fsencode(shop.folder) in file.read_bytes() for file in out.iterdir())
    packages = (shop.folder / "maker").rename(shop.folder / "user") / "site-packages"
    child = shop.start("sys.path.append(sys.argv[2]); show(ol.load(sys.argv[1]))", out, packages)
    assert (child.communicate()[0].strip(), child.returncode) == ("3.0", 0)


def test_a_truncated_or_foreign_file_is_an_error(shop):
    path = by_hand(shop.op())
    data = path.read_bytes()
    for size in (0, 3, 63, 200, 4096, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ol.BuildError, match="truncated"):
            ol.load(path)
    with pytest.raises(ol.BuildError, match="not a shared object"):
        ol.load(shop.write("text.so", "hello"))


def test_another_abi_version_gets_a_plain_message(shop):
    text = "#include <oarlock/abi.h>\n#undef OARLOCK_ABI_VERSION\n#define OARLOCK_ABI_VERSION 99\n"
    with pytest.raises(ol.BuildError, match=r"ABI.* 99"):
        ol.load(by_hand(shop.write("future.cc", text + shop.text())))


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_a_cpu_without_avx_shares_the_cache_and_runs_none(shop, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It could make numpy itself run AVX.
    prelude = "volatile double seed = 2;\n"
    prelude += "template <class T> [[gnu::noinline]] T square(T x) { return x * x; }\n"
    prelude += "double initialised = square<double>(seed);"
    source = shop.op("square(initialised)", prelude)
    recipe = builder.make_recipe(source, flags=["-march=native", "-mavx2"])
    prebuilt.write_libraries([(recipe, str(shop.folder / "out"))])
    code = """
show(ol.load(sys.argv[1], flags=["-march=native", "-mavx2"]))
show(ol.load(sys.argv[2]))
try:
    ol.load(sys.argv[3])
except ol.BuildError as error:
    print(error)
"""
    wide = by_hand(source, "-mavx2")
    output = shop.run(
        code, source, shop.folder / "out", wide, prefix=["qemu-x86_64", "-cpu", "Nehalem"]
    )
    refusal = f"{wide} was built for avx2, and this CPU runs only baseline"
    assert output.splitlines() == ["16.0", "16.0", refusal]
