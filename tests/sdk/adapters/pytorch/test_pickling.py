import copy
import pickle
import subprocess
import sys

import pytest

import oarlock as ol

torch = pytest.importorskip("torch")

SCRIPT = """
import sys, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, op):
        self.op = op
    def __len__(self):
        return 3
    def __getitem__(self, i):
        return self.op(torch.tensor(i, dtype=torch.float64))

if __name__ == "__main__":
    module = torch.load(sys.argv[1], weights_only=False)
    x = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    module.cube(x).backward()
    print(module.cube, x.grad.item(), module.which(torch.ones(3)).tolist())
    if sys.argv[2] == "workers":
        rows = Rows(module.cube)
        loader = torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="spawn")
        assert [row.item() for row in loader] == [0, 1, 8]
"""


def test_in_one_process_a_copy_is_the_operator_itself(ops):
    for op in map(ol.to_torch, (ops.cube, ops.reshape, ops.which.using("plain", tile=9))):
        assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is copy.copy(op) is op


@pytest.mark.parametrize("mode", ["alone", pytest.param("workers", marks=pytest.mark.exhaustive)])
def test_a_saved_module_loads_in_a_new_process(ops, tmp_path, mode):
    module = torch.nn.Module()
    module.cube, module.which = ol.to_torch(ops.cube), ol.to_torch(ops.which.using("plain", tile=9))
    torch.save(module, tmp_path / "module.pt")
    (tmp_path / "load.py").write_text(SCRIPT)
    command = [sys.executable, "load.py", "module.pt", mode]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert said.strip() == f"{module.cube} 12.0 [1, 9]"
