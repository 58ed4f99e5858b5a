"""What `oarlock new` and `oarlock build` tell an editor, and what they leave alone."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import oarlock as ol
from oarlock import compile_database
from oarlock.builder import make_recipe
from oarlock.cli.main import main

DATABASE = Path("compile_commands.json")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def update(source, **options):
    Path(source).parent.mkdir(exist_ok=True)
    Path(source).touch()
    return compile_database.update(make_recipe(source, **options))


def listed(database=DATABASE):
    return {Path(entry["file"]).name: entry for entry in json.loads(database.read_text())}


def diagnostics(source):
    if not shutil.which("clangd"):
        pytest.skip("needs clangd")
    # The lines are those at which it also tries every refactoring, which is no test of ours.
    command = ["clangd", f"--check={source}", "--check-lines=1", "--log=error"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr), done.stderr
    return done.stderr


def test_one_folder_has_every_public_header():
    names = {path.name for path in Path(ol.get_include(), "oarlock").glob("*.h")}
    assert names >= {"abi.h", "c_api.h", "cuda.h", "op.h", "predictor.h", "vec.h"}


@pytest.mark.parametrize("source", ["a b/squash/squash.cc", "a b/squash/squash.cu"])
def test_clangd_understands_a_new_project(source):
    assert main(["new", "a b/squash", "--cuda"]) == 0
    assert diagnostics(source) == ""
    Path(source).with_name(DATABASE.name).unlink()
    assert "undeclared identifier 'ol'" in diagnostics(source)


def test_build_tells_clangd_its_options_even_if_it_fails():
    Path("headers").mkdir()
    Path("headers/mine.h").write_text("constexpr int kWidth = WIDTH;\n")
    Path("op.cc").write_text("#include <oarlock/vec.h>\n#include <mine.h>\nint x = kWidht;\n")
    words = ["build", "op.cc", "-I", "headers", "-DWIDTH=4"]
    assert main([*words, "--no-compile-commands"]) == 2 and not DATABASE.exists()
    assert main(words) == 2
    [error] = diagnostics("op.cc").splitlines()
    assert "did you mean 'kWidth'" in error


def test_clangd_gets_nvccs_flags_whose_value_is_the_next_word():
    Path("op.cu").write_text("static_assert(WIDTH == 4 && __cplusplus > 201703);\n")
    assert update("op.cu", cuda_flags="-D WIDTH=4 -std c++20 -lineinfo") == []
    assert diagnostics("op.cu") == ""


def test_our_entries_follow_the_last_build_and_go_with_their_files():
    for source, flags in (("a.cc", "-DOLD"), ("b.cc", ""), ("a.cc", "-DNEW")):
        assert update(source, flags=flags) == []
    assert len(json.loads(DATABASE.read_text())) == 2
    assert {"-DOLD", "-DNEW"} & {*listed()["a.cc"]["arguments"]} == {"-DNEW"}
    Path("b.cc").unlink()
    update("c.cu", cuda_flags="-DWIDE --use_fast_math")
    assert [*listed()] == ["a.cc", "c.cu"]
    assert {"-DWIDE", "--use_fast_math"} & {*listed()["c.cu"]["arguments"]} == {"-DWIDE"}


def test_another_tools_database_is_joined_and_keeps_every_entry(tmp_path):
    theirs = [
        {"directory": str(tmp_path), "file": name, "command": f"g++ -c {name} -DÄ"}
        for name in ("src/theirs.cc", "generated.cc")
    ]
    Path("out").mkdir()
    Path("out/real.json").write_text(json.dumps(theirs))
    DATABASE.symlink_to("out/real.json")
    assert update("src/theirs.cc") == update("src/op.cc") == []
    assert json.loads(DATABASE.read_text())[:-1] == theirs and "op.cc" in listed()
    assert DATABASE.is_symlink() and not ("src" / DATABASE).exists()


@pytest.mark.parametrize("text", ["[{}, // mine", '{"a": 1}', "[1]"])
def test_a_file_that_is_no_database_is_left_alone(text):
    DATABASE.write_text(text)
    [problem] = update("op.cc")
    assert "was left as it is" in problem and DATABASE.read_text() == text


def test_flags_that_were_given_by_hand_are_not_hidden():
    Path("compile_flags.txt").write_text("-DMINE\n")
    assert update("op.cc") == [] and not DATABASE.exists()


def test_builds_at_the_same_time_lose_no_entry():
    sources = [f"op{index}.cc" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(update, sources))
    assert sorted(listed()) == sources
