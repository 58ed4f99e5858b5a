"""docs/ops.md, and the table of ONNX operators in docs/builtins.md, against the sources."""

import re
import runpy

from oarlock.builtin_ops import catalog

PROMISED = """
Abs Add And ArgMax AveragePool BatchNormalization Cast CastLike Clip Concat Constant ConstantOfShape
Conv ConvTranspose Div Equal Erf Exp Expand Flatten Gather Gelu Gemm GlobalAveragePool Greater
GreaterOrEqual HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual
Log LogSoftmax MatMul Max MaxPool Min Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean
ReduceSum Relu Reshape Resize Shape Sigmoid Size Slice Softmax Split Sqrt Squeeze Sub Tanh Tile
Transpose Unsqueeze Where
"""
NEED_NO_OP = {"Constant", "Identity"}


def coverage(repo):
    """For each operator in the table, the ops that its row names: a name opens each code span."""
    page = (repo / "docs/builtins.md").read_text(encoding="utf-8")
    section = page.partition("## ONNX operators\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \| (.+) \|$", section, re.MULTILINE)[1:]
    return {
        operator: re.findall(r"^\w+(?=$|\()|\w+(?=\()", "\n".join(re.findall("`(.+?)`", ops)), re.M)
        for operators, ops in rows
        for operator in re.findall(r"\w+", operators)
    }


def test_the_op_reference_is_up_to_date(repo):
    render = runpy.run_path(repo / "tools/op_reference.py")["render"]
    page = (repo / "docs/ops.md").read_text(encoding="utf-8")
    assert page == render(), "run `python tools/op_reference.py`"


def test_every_op_is_documented():
    assert [entry.name for entry in catalog.entries().values() if not entry.doc] == []


def test_the_table_holds_every_promised_operator(repo):
    assert set(PROMISED.split()) - set(coverage(repo)) == set()


def test_every_operator_in_the_table_names_ops_that_exist(repo):
    for operator, ops in coverage(repo).items():
        assert ops or operator in NEED_NO_OP, operator
        assert set(ops) <= set(catalog.entries()), operator
