"""`oarlock tune` and `oarlock bench`: their inputs, exit statuses and three kinds of output."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import oarlock as ol
from oarlock.cli.main import main
from oarlock.op_registry import introspection
from oarlock.tuner import comparison

pytestmark = pytest.mark.usefixtures("tuning_file")


def cpu_variants(name):
    return [variant.label for variant in introspection.variants_of(ol.registry[name])]


@pytest.fixture
def run(repo, capsys, tmp_path, monkeypatch):
    """Runs a command line, in which STAGED and RMS_NORM name sources. Gives status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "_COPY_BYTES", 8 << 20)
    sources = {
        "STAGED": repo / "tests/sdk/tuner/staged.cc",
        "RMS_NORM": repo / "examples/custom_op/rms_norm.cc",
    }

    def run(line, *more):
        status = main([*(str(sources.get(word, word)) for word in line.split()), *more])
        return status, *capsys.readouterr()

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_tune_records_each_shape(run, tuning_file):
    status, out, err = run("tune STAGED --op plain --shape n=100 --shape n=9 --dtype f32")
    assert (status, err) == (0, "")
    assert len(re.findall(r"^best: quick@\w+ delay=50", out, re.MULTILINE)) == 2
    assert len(tuning_file.read_text().splitlines()) == 3
    assert ol.registry["staged.plain"].explain(np.ones(10, "f")).knobs == {"delay": 50}


def test_tune_exits_1_when_nothing_is_right(run):
    with pytest.warns(UserWarning, match="no candidate is right"):
        status, out, _ = run("tune STAGED --op hopeless --shape n=8 --json")
    [result] = json.loads(out, parse_constant=pytest.fail)["results"]
    assert (status, result["best"], result["trials"][0]["seconds"]) == (1, None, None)


def test_bench_gives_each_variant_beside_numpy_and_the_bandwidth(run, tuning_file):
    status, out, _ = run("bench RMS_NORM --shape m=8,n=100 --budget 0.1 --json")
    report = json.loads(out)
    [result] = report["results"]
    assert (status, result["call"]) == (0, "x: f32[8, 100], weight: f32[100], eps=1e-06")
    assert result["bytes"] == (800 + 100 + 800) * 4
    assert [x["variant"] for x in result["variants"]] == cpu_variants(result["op"])
    for variant in result["variants"]:
        assert variant["gb_per_second"] == pytest.approx(6800 / variant["seconds"] / 1e9)
    assert result["reference_seconds"] > 0 < report["bandwidth_gb_per_second"]
    assert not tuning_file.exists()


def test_bench_takes_npy_files_by_name_or_in_order(run):
    np.save("activations.npy", np.ones((3, 5)))
    np.save("weight.npy", np.ones(5, ">f8"))
    for inputs in ("weight.npy activations.npy", "--input x=activations.npy"):
        status, out, _ = run(f"bench RMS_NORM {inputs} --set eps=0.5 --budget 0.1")
        assert status == 0
        assert "(x: f64[3, 5], weight: f64[5], eps=0.5)" in out
        assert re.search(r"^numpy +[\d.]+ \ws +1\.00x +[\d.e-]+ +\d+%", out, re.MULTILINE)


def test_bench_takes_a_built_in_and_shows_no_time_for_a_wrong_variant(run):
    assert run("bench oarlock.softmax --shape x=4x8 --budget 0.1")[0] == 0
    status, out, _ = run("bench STAGED --op bad_default --shape n=8 --budget 0.1")
    assert status == 1
    assert re.search(r"^default@baseline[ -]+wrong: y\[", out, re.MULTILINE)


def test_the_page_is_self_contained_and_keeps_text_as_text(run, tmp_path):
    name = "<script>&amp;"
    line = "tune STAGED --op fatal --shape n=8 --budget 2 --html page.html --name"
    assert run(line, name)[0] == 0
    page = Page(tmp_path / "page.html")
    assert page.tags.count("svg") == 2
    assert not {"script", "link", "img", "b"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert f"{name}.fatal: the search" in page.text
    assert "<b>not today</b>" in page.text


def test_the_page_of_bench_plots_time_against_size(run, tmp_path):
    line = "bench RMS_NORM --shape n=8 --shape m=4,n=64 --budget 0.1 --html page.html"
    assert run(line)[0] == 0
    page, contenders = (
        Page(tmp_path / "page.html"),
        1 + len(cpu_variants("rms_norm.rms_norm")),
    )
    assert page.tags.count("polyline") == contenders
    assert page.tags.count("circle") == 2 * contenders


@pytest.mark.parametrize("command", ["tune", "bench"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("RMS_NORM", "needs more sizes, as in --shape n=256"),
        ("RMS_NORM --shape n=-1", "as in m=512,n=1024"),
        ("RMS_NORM --shape n=1,n=2", "each name once"),
        ("RMS_NORM --shape n=2x3", "n is one number"),
        ("RMS_NORM --shape n=8 --shape n=0", "expected n >= 1"),
        ("RMS_NORM --shape m=99999999,n=99999999", "cannot hold"),
        ("RMS_NORM --shape n=8 --dtype i32", "it takes T=f32; T=f64"),
        ("RMS_NORM --shape n=8 --dtype quad", "quad is not one of"),
        ("RMS_NORM --shape n=8 --set epsilon=1", "there is no epsilon"),
        ("RMS_NORM --shape n=8 --set eps=small", "eps is"),
        ("RMS_NORM --shape n=8 --budget 0", "budget is 0"),
        ("RMS_NORM --shape n=8 --op other", "the ops are rms_norm, rms_norm_grad"),
        ("RMS_NORM --shape n=8 --html nowhere/page.html", "a folder that exists"),
        ("RMS_NORM text.npy", "not a .npy file"),
        ("RMS_NORM --input x=absent.npy", "absent.npy: No such file"),
        ("STAGED --op plain --shape n=8,q=3", "there is no q"),
        ("absent.cc --shape n=8", "absent.cc: No such file"),
    ],
)
def test_bad_input_exits_2_before_any_work(run, tmp_path, tuning_file, command, words, message):
    (tmp_path / "text.npy").write_text("1, 2, 3")
    status, out, err = run(f"{command} {words}")
    assert (status, out) == (2, "")
    assert message in err
    assert not tuning_file.exists()
