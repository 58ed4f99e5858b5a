import subprocess
import sys
from xml.etree import ElementTree

import pytest

from oarlock.checker.report import Coverage, Failure, Report
from oarlock.op_registry.op import Explanation
from oarlock.runtime.execution.profiling import Profile, Row
from oarlock.tuner.result import Result, Trial

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

FILL = """%%oarlock {options}
#include <oarlock/op.h>
{header}
void fill(ol::Out<float> y) {{ y[0] = {value}; }}
OL_OP(fill, "() -> (y: {dtype}[])", fill);
"""


def fill(value, options="", header="", dtype="f32"):
    return FILL.format(value=value, options=options, header=header, dtype=dtype)


MORE = {
    "first": fill(1),
    "keep": "old = fill",
    "edited": fill("A + B", "-DA=2 -Wall  # a remark", '#include "b.h"\nstatic int unused;'),
    "both": "print(old.fill(), fill.fill(), ol.registry['fill.fill']())",
    "typo": fill("nonesuch"),
    "schema": fill(1, dtype="f33"),
    "name": fill(1, "my-op"),
    "still": "%load_ext oarlock\nprint(fill.fill())",
    "knobbed": fill("T", "tiles --knob T=2,4 --targets baseline"),
    "pinned": "print(tiles.fill(), tiles.fill.using(T=4)(), *tiles.fill.variants)",
}


def rows_of(markup):
    return [[cell.text for cell in row] for row in ElementTree.fromstring(markup).iter("tr")]


@pytest.fixture(scope="module")
def outputs(repo, tmp_path_factory):
    """By cell: those of the example, and then of MORE in the same kernel."""
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "b.h").write_text("#define B 3\n")
    notebook = nbformat.read(repo / "examples/notebook/first_op.ipynb", as_version=4)
    tolerant = {"tags": ["raises-exception"]}
    for name, text in MORE.items():
        notebook.cells.append(nbformat.v4.new_code_cell(text, id=name, metadata=tolerant))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_TUNING", str(folder / "tuning.txt"))
        patch.setenv("IPYTHONDIR", str(folder))
        nbclient.execute(notebook, cwd=folder)
    return {cell.id: cell.get("outputs") for cell in notebook.cells}


def test_the_example_builds_checks_and_tunes_with_a_table_for_each(outputs):
    assert "[-1.,  0.,  3.]" in outputs["cell-4"][-1].data["text/plain"]
    built, checked, tuned, explained = (
        outputs[f"cell-{number}"][-1].data["text/html"] for number in (3, 6, 8, 9)
    )
    assert rows_of(built)[1][0] == "activations.leaky_relu"
    assert rows_of(checked)[1][2].startswith("ok, ") and "passed" in checked
    assert "grain=" in rows_of(tuned)[1][0]
    assert any(f"{standing}: " in tuned for standing in ("best", "chosen", "undecided"))
    assert rows_of(explained)[0] == ["variant", "knobs", "threads", "reason"]


def test_running_a_cell_again_reloads_and_a_failure_changes_nothing(outputs):
    assert outputs["both"][0].text == "1.0 5.0 5.0\n"
    assert outputs["still"][0].text == "5.0\n"


def test_a_cell_takes_knobs_and_targets(outputs):
    assert outputs["pinned"][0].text == "2.0 4.0 default@baseline\n"


def test_errors_and_warnings_point_at_the_cells_lines(outputs):
    [typo], [schema], [name] = outputs["typo"], outputs["schema"], outputs["name"]
    assert typo.traceback[0].startswith("BuildError: cell:4:") and "nonesuch" in typo.traceback[0]
    assert schema.ename == "SchemaError" and "cell:5" in schema.evalue
    assert "'my-op' cannot name a variable" in name.evalue
    assert outputs["edited"][0].text.startswith("cell:4:")


def test_outside_ipython_the_import_loads_nothing_for_notebooks():
    code = "import sys, oarlock; assert not {'IPython', 'oarlock.notebook'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_users_text_stays_text():
    text = "<script>alert('&')</script>"
    trials = [Trial(text, {}, 1, 1e-3, "ok"), Trial(text, {}, 1, 1e-3, "wrong", message=text)]
    reports = [
        Report(
            [Failure(text, text, text, text, text)], [Coverage(text, text, 0, 0)], [text], [], 0
        ),
        Result(text, text, text, 1, trials[0], trials, 2, 1.0, 1.0, [text], None, text),
        Explanation(text, {text: 1}, 1, text),
        Profile(1, [Row(0, text, text, text, text, 1e-3)]),
    ]
    for report in reports:
        markup = report._repr_html_()
        assert "<script" not in markup and rows_of(markup)[1][0] == text
