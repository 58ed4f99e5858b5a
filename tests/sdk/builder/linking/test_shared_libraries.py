"""A load runs the linked libraries and response files that are on disk at that moment."""

import ctypes
import os
import subprocess

import numpy as np
import pytest

import oarlock as ol
from oarlock import builder
from oarlock.adapters import marshalling
from oarlock.builder import cache_writer, prebuilt, response_files

USES = 'extern "C" double dep();'


def giving(value):
    # gcc makes such a static one for the whole process.
    return (
        f"inline double& held() {{ static double value = {value}; return value; }}\n"
        'extern "C" double dep() { return held(); }\n'
        'extern "C" void set(int value) { held() = value; }'
    )


@pytest.mark.parametrize("soname", [False, True])
def test_a_rebuilt_library_runs_and_old_handles_keep_the_old(shop, soname):
    name, source = f"rebuilt{soname}", shop.op("dep()", USES)
    script = shop.write("versions.map", "V1 { global: *; };")
    flags = [f"-Wl,-soname,lib{name}.so,--version-script={script}"] * soname
    loads = []
    for value in (1, 2):
        path = shop.shared(f"lib{name}.so", giving(value), *flags)
        options = {"flags": [f"-L{shop.folder}", f"-l{name}"]} if soname else {"libraries": [path]}
        loads.append(ol.load(source, **options))
    assert list(map(shop.value, loads)) == [1, 2]
    assert marshalling.identify(loads[0].value) != marshalling.identify(loads[1].value)
    if soname:
        assert [shop.value(each, "default@baseline") for each in loads] == [1, 2]
        with pytest.raises(ol.BuildError, match=rf"lib{name}\.so has changed since op was loaded"):
            ol.check(loads[0], lambda x: x, sanitizers=False)


def test_onednn_leaves_its_name_to_paddles(shop):
    ours, theirs = (
        shop.shared(f"{folder}/libdnnl.so.3", giving(value), "-Wl,-soname,libdnnl.so.3")
        for value, folder in enumerate(["site-packages/onednn", "paddle"], 1)
    )
    text = USES + 'extern "C" int later() { return dep(); }'
    user = shop.shared("paddle/libpaddle.so", text, theirs, "-Wl,-rpath,$ORIGIN")
    code = "show(ol.load(sys.argv[1], libraries=sys.argv[2]))\n"
    code += "import ctypes; print(ctypes.CDLL(sys.argv[3]).later())"
    assert shop.run(code, shop.op("dep()", USES), ours, user).split() == ["1.0", "2"]
    assert list(shop.cache.rglob("libdnnl.so.3"))
    cache_writer.clear()
    assert not list(shop.cache.rglob("libdnnl.so.3"))


def test_libraries_of_one_name_in_two_folders_stay_apart_at_any_depth(shop):
    source, loads = shop.op("outer()", "double outer();"), []
    for value, folder in enumerate("ab", 1):
        shop.shared(f"{folder}/libinner.so", giving(value))
        flags = [f"-L{shop.folder / folder}", "-linner", "-Wl,-rpath,$ORIGIN"]
        shop.shared(f"{folder}/libouter.so", USES + "double outer() { return dep(); }", *flags)
        loads.append(ol.load(source, flags=flags[:1], libraries=["outer"]))
    assert list(map(shop.value, loads)) == [1, 2]


def test_onnx_runtime_gets_the_rebuilt_library_too(shop):
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    text = '<ir_version: 9, opset_import: ["" : 17, "op" : 1]> g (double[1] x) => (double[1] y)'
    model = onnx.parser.parse_model(text + "{ y = op.value(x) }").SerializeToString()
    for value in (1, 2):
        path = shop.shared("libserved.so", giving(value), "-Wl,-soname,libserved.so")
        recipe = builder.make_recipe(shop.op("dep()", USES), flags=[f"-L{path.parent}", "-lserved"])
        prebuilt.write_libraries([(recipe, str(shop.folder / "out"))])
        served = ol.onnxruntime_library(ol.load(shop.folder / "out"))
        cache_writer.clear()
        (options := ort.SessionOptions()).register_custom_ops_library(served)
        assert ort.InferenceSession(model, options).run(None, {"x": np.ones(1)})[0] == value


def test_an_unchanged_library_is_the_one_that_the_process_has(shop):
    path, source = shop.shared("libstate.so", giving(1)), shop.op("dep()", USES)
    library = ol.load(source, libraries=[path])
    ctypes.CDLL(str(path)).set(5)
    os.utime(path)
    assert (shop.value(library), shop.value(ol.load(source, libraries=[path]))) == (5, 5)


def test_a_library_may_be_copied_over_while_it_is_in_use(shop):
    paths = [shop.shared(f"{n}/libdep.so", giving(n), "-Wl,-soname,libdep.so") for n in (1, 2)]
    code = """
import shutil
old = ol.load(sys.argv[1], libraries=[sys.argv[2]])
shutil.copyfile(sys.argv[3], sys.argv[2])
show(old), show(ol.load(sys.argv[1], libraries=[sys.argv[2]]))
"""
    child = shop.start(code, shop.op("dep()", USES), *paths)
    assert (child.communicate()[0].split(), child.returncode) == (["1.0", "2.0"], 0)


def test_an_archive_found_by_the_environment_is_followed(shop, monkeypatch):
    monkeypatch.setenv("LIBRARY_PATH", str(shop.folder))
    source = shop.op("dep()", USES)
    for value in (1, 2):
        shop.shared("dep.o", giving(value), "-c")
        subprocess.run(["ar", "rcsT", "libthin.a", "dep.o"], cwd=shop.folder, check=True)
        assert shop.value(ol.load(source, libraries=["thin"])) == value


def test_a_file_that_the_assembler_embeds_is_followed(shop):
    data = shop.folder / "table.bin"
    prelude = f'asm(".section .rodata; table: .incbin \\"{data}\\"; .text");'
    source = shop.op("table[0]", prelude + '[[gnu::visibility("hidden")]] extern char table[];')
    for value in (1, 2):
        data.write_bytes(bytes([value]))
        assert shop.value(ol.load(source)) == value


def test_a_missing_response_file_is_named(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    with pytest.raises(ValueError, match=r"response file /.*/absent\.txt does not exist"):
        ol.load(shop.op(), flags="-O1 @absent.txt")


def test_an_edited_response_file_rebuilds(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    shop.write("outer.txt", "-DA=10 @inner.txt")
    monkeypatch.setenv("CXXFLAGS", "@environment.txt")
    for b, c in ((1, 100), (2, 100), (2, 200)):
        shop.write("inner.txt", f"'-DB=({b} + 0)'")
        shop.write("environment.txt", f"-DC={c}")
        assert shop.value(ol.load(shop.op("A + B + C"), flags=["@outer.txt"])) == 10 + b + c


def test_response_files_are_read_as_gcc_reads_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words").write_text("a\\ b 'c \"d'\n e,f")
    assert [*response_files.expand(["@words", "@absent"])] == ["a b", 'c "d', "e,f", "@absent"]
    assert [*response_files.expand(["-Wl,@words"])] == ["-Wl,a b", '-Wl,c "d', "-Xlinker", "e,f"]
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf-DA\r\n-DB\r\n")
    assert [*response_files.expand(["@saved"])] == ["-DA", "-DB"]
    (tmp_path / "loop").write_text("@loop")
    with pytest.raises(ValueError, match="includes itself"):
        [*response_files.expand(["@loop"])]
