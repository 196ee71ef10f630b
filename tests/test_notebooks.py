"""The notebooks run from top to bottom, on the GPU or in the simulator."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.backends import HAS_GPU

FOLDER = Path(__file__).parent.parent / "notebooks"
SAYS = {
    "1_quick_start": "same memory: True",
    "2_drift_from_torch": "target[1, 20, 7] is 255",
    "3_launch_limits_and_timing": "over the limit of 1024",
    "4_your_own_ops": "GradientError: the gradient of gain",
    "5_answer_selection": "-> ",
    "6_speed": "a copy moves",
}


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def case(path):
    marks = [pytest.mark.xdist_group("large")] if is_large(path) else []
    return pytest.param(path, id=path.stem, marks=marks)


def is_large(path):
    return HAS_GPU and path.stem == "6_speed"


@pytest.mark.parametrize("path", [case(path) for path in sorted(FOLDER.glob("*.ipynb"))])
def test_notebook(path, request):
    if is_large(path):
        request.getfixturevalue("room")
    if path.stem == "5_answer_selection":
        request.getfixturevalue("optimised")
    notebook = nbformat.read(path, 4)
    assert notebook.cells[0].source.partition("\n")[0].endswith("?")
    committed = outputs_of(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()
    for outputs in (committed, outputs_of(notebook)):
        assert SAYS[path.stem] in "".join(output.get("text", "") for output in outputs)
        assert any("image/png" in output.get("data", {}) for output in outputs)
        assert "stderr" not in [output.get("name") for output in outputs]
