"""The page on porting shows other frameworks' C++, which the test of the docs doesn't build."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from oarlock.builder import compiler_command


@pytest.mark.exhaustive
@pytest.mark.parametrize(("package", "macro"), [("torch", "TORCH_LIBRARY"), ("paddle", "PD_BUILD")])
def test_the_op_to_be_ported_compiles(repo, package, macro):
    headers = Path(pytest.importorskip(package).__file__).with_name("include")
    blocks = re.findall(r"```cpp\n(.*?)```", (repo / "docs/porting.md").read_text("utf-8"), re.S)
    [source] = [block for block in blocks if macro in block]
    folders = [headers, headers / "third_party", sysconfig.get_path("include")]
    flags = ["-std=c++20", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in folders)]
    command = [*compiler_command(), *flags, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
