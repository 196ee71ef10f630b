"""The package as a program sees it: imports, the demo, the example and the docs' code."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cupy_losses as cl
from benchmarks import chart
from cupy_losses import nn
from examples import question_answers
from examples.answer_selection import Encoder
from tests.backends import HAS_GPU, needs_gpu
from tests.reference import assert_close

ROOT = Path(__file__).parent.parent


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_neither_torch_nor_cupy():
    script = "import sys, cupy_losses; print(sorted({'torch', 'cupy'} & set(sys.modules)))"
    assert python("-c", script).strip() == "[]"


@pytest.mark.parametrize(
    ("missing", "library"),
    [("torch cupy", "numpy"), ("cupy", "torch"), *[("torch", "cupy")] * HAS_GPU],
)
def test_works_with_a_library_missing(missing, library):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({missing.split()}))
import cupy_losses as cl, {library} as xp
print(float(cl.value_and_grad(cl.cross_entropy)(xp.zeros((1, 2)), xp.asarray([0]))[1][0, 1]))
"""
    assert python("-c", script).strip() == "0.5"


@pytest.mark.parametrize(
    ("missing", "module", "advice"),
    [("torch", "nn", "`torch`"), ("cupy", "kernels_cu.runtime.gpu", "`cuda13`")],
)
def test_a_missing_library_names_its_extra(missing, module, advice):
    script = f"""
import sys
sys.modules["{missing}"] = None
try:
    import cupy_losses.{module}
except ImportError as error:
    print(error)
"""
    assert advice in python("-c", script)


def test_imports_go_one_way():
    """Down these floors, and from one family of ops to no other."""
    floors = ["kernels_cu", "interop", "engine", "custom", "ops", "nn"]
    for floor, name in enumerate(floors):
        for path in (ROOT / "cupy_losses" / name).rglob("*.py"):
            *package, _ = own = path.relative_to(ROOT / "cupy_losses").with_suffix("").parts
            for dots, module in re.findall(
                r"^ *from (\.+)([\w.]*)", path.read_text(), re.MULTILINE
            ):
                target = [*package[: len(package) + 1 - len(dots)], *module.split(".")]
                assert target[0] not in floors[floor + 1 :], (path, module)
                assert target[:1] != ["ops"] or name != "ops" or target[1] == own[1], (path, module)


def test_traversals_and_mathematics_know_nothing_of_each_other():
    allowed = {"core": "core", "traversal": "core|traversal", "math": "core|math"}
    for folder, others in allowed.items():
        for path in (ROOT / "kernels_cu" / folder).iterdir():
            for included in re.findall(r'#include "(\w+)/', path.read_text()):
                assert re.fullmatch(f"simulator|{others}", included), (path, included)


def test_demo():
    output = python("-m", "cupy_losses")
    assert ("simulator" in output) != HAS_GPU
    assert re.search(r"max threads per block +1024", output)
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)]
    assert losses[-1] < losses[0] / 10


def test_custom_linear():
    assert python("-m", "examples.custom_linear").count("gradcheck passed: True") == 3


def test_quadratic_contrast():
    output = python("-m", "examples.quadratic_contrast", "--size=24")
    assert "block (64, 64) has 4096 threads, over the limit of 1024" in output
    assert float(re.search(r"relative difference (\S+)", output)[1]) < 1e-5


def accuracies(*arguments):
    """Top-1 and MRR, by ranker."""
    output = python("-m", "examples.answer_selection", *arguments)
    rows = re.findall(r"\| ([a-z ]+) \| ([\d.]+)[^|]*\| ([\d.]+)", output)
    return {name: (float(top1), float(mrr)) for name, top1, mrr in rows}


@pytest.mark.usefixtures("optimised")
def test_answer_selection_learns_as_torch_does():
    found = accuracies("--steps=100", "--batch=32", "--features=16", "--hidden=16", "--rate=0.02")
    assert found["ours"][1] > 4 * max(found["chance"][1], found["word overlap"][1])
    assert found["ours"] == pytest.approx(found["torch"], abs=0.1)


@needs_gpu
def test_answer_selection_in_a_graph_gives_the_same_results():
    options = "--steps=50", "--only=ours", "--negatives=3"
    assert accuracies(*options, "--graph") == accuracies(*options)


@pytest.mark.parametrize("pooling", ["max", "mean", "last"])
def test_both_encoders_pool_alike(pooling):
    ours, theirs = (Encoder(each, 4, 5, pooling) for each in (True, False))
    ours.load_state_dict(theirs.state_dict())
    texts = question_answers.encode([["a", "b", "c"], ["d"], ["e", "f"]], "cpu")
    assert_close(ours(texts), theirs(texts).detach())


def test_question_files_as_users_bring_them(tmp_path):
    line = '{"question": "What is it?", "answer": "A test."}'
    (path := tmp_path / "pairs.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    assert [pair.answer for pair in question_answers.read(path)] == [["a", "test"]] * 2
    path.write_text(f'{line}\n{{"question": "?"}}')
    with pytest.raises(ValueError, match="line 2 is no JSON object with"):
        question_answers.read(path)


@pytest.mark.usefixtures("optimised")
def test_segmentation(tmp_path):
    picture, options = (
        tmp_path / "masks.png",
        ("--steps=40", "--width=4", "--size=32", "--rate=0.02"),
    )
    output = python("-m", "examples.segmentation", *options, f"--picture={picture}")
    ours, theirs = map(float, re.findall(r"\| (?:ours|torch) \| ([\d.]+)", output))
    assert ours > 0.5
    assert ours == pytest.approx(theirs, abs=0.1)
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("optimised")
def test_language_model():
    sizes = "--steps=20", "--batch=4", "--length=16", "--vocabulary=500", "--width=64", "--layers=1"
    output = python("-m", "examples.language_model", *sizes, "--rate=0.01")
    rows = [line.split("|")[2:8] for line in output.splitlines()[2:]]
    assert len(rows) >= 2
    for first, *_, last, gap in (map(float, row) for row in rows):
        assert last < first - 1
        assert gap < 0.05


@pytest.mark.usefixtures("optimised")
def test_twin_training():
    output = python("-m", "examples.twin_training", "--steps=2", "--batch=2", "--size=32")
    assert "the twins agree to 1e-06" in output


def with_examples():
    public = {name: getattr(package, name) for package in (cl, nn) for name in package.__all__}
    return [pytest.param(each, id=name) for name, each in public.items() if ">>>" in each.__doc__]


@pytest.mark.parametrize("public", with_examples())
def test_docstring_examples(public):
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


def test_links_in_the_docs():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            if anchor:
                heads = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in heads], path


def test_the_chart_shows_the_current_figures():
    drawn = (chart.DOCS / "speed.svg").read_text()
    for bar in chart.bars():
        assert f"{bar.ratio:.2f}x {bar.peer}" in drawn, "run python -m benchmarks.chart"


def code_blocks():
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for number, code in enumerate(
            re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
        ):
            yield pytest.param(code, id=f"{path.name} {number}")


@pytest.mark.parametrize("code", list(code_blocks()))
def test_examples_in_the_docs(code):
    """Without a GPU, NumPy stands in for CuPy and the CPU for CUDA."""
    if not HAS_GPU:
        if re.search("CUDAGraph|begin_capture", code):
            pytest.skip("needs a GPU")
        code = code.replace("import cupy as", "import numpy as").replace('"cuda"', '"cpu"')
    names = {}
    exec(code, names)
    assert float(names["loss"].sum().item()) > 0
