import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ACTIVATIONS, KERNELS, needs_library

pytest.importorskip("cutlass_library", reason="nvidia-cutlass is needed only to build")

from cutlass_glu._codegen.activations import BuiltIn
from cutlass_glu._codegen.tiles import TILES
from cutlass_glu._codegen.visitors import emit_visitor

GENERATOR = Path(__file__).parents[2] / "cutlass_glu" / "_codegen"


def generate(folder, architectures=("80", "90"), delete=()):
    """Runs a copy of the generator as CMake does, with torch out of reach, and returns all that it wrote."""
    copy = shutil.copytree(GENERATOR, folder / "_codegen")
    for name, pattern in delete:
        text, count = re.subn(pattern, "", (copy / name).read_text())
        assert count == 1
        (copy / name).write_text(text)
    (folder / "torch.py").write_text("raise ImportError('the generator must not need torch')")
    command = [sys.executable, "-B", "-m", "_codegen", "out", *architectures]
    listed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert {path.name for path in folder.iterdir()} == {"_codegen", "out", "torch.py"}
    return "".join((folder / name).read_text() for name in listed.strip().split(";"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("whole"))


@needs_library
def test_the_library_holds_what_the_generator_lists(sources):
    assert set(KERNELS) <= set(re.findall(r'"(sm\d+_\w+)"', sources))
    assert re.findall(r"struct Gate_(\w+)", sources) == ACTIVATIONS


def test_no_two_instances_share_a_name(sources):
    names = re.findall(r"launch_op<(\w+)>", sources)
    assert len({*names}) == len(names) == sum(len(tile.format.dtypes) for tile in TILES)


def test_deleting_a_definition_or_a_row_removes_it(sources, tmp_path):
    deletions = [
        ("activations.py", r"@activation\(\)\ndef relu.*\n.*\n"),
        ("tiles.py", r" *Tile\(Schedule.PINGPONG, 128, 88.*\n"),
    ]
    reduced = generate(tmp_path, delete=deletions)
    for name in ("relu", "128x88"):
        assert name in sources
        assert name not in reduced


def test_hopper_kernels_need_architecture_90(sources, tmp_path):
    assert "sm90" in sources
    assert "sm90" not in generate(tmp_path, ["80"])


def keyword(gate, ops):
    return ops.saturated(gate, limit=2.0)


def augmented(gate, ops):
    gate += 1
    return gate


def unknown_function(gate, ops):
    return ops.sin(gate)


def extra_argument(gate, ops):
    return ops.tanh(gate, gate)


def branch(gate, ops):
    return gate if gate > 0 else 0


@pytest.mark.parametrize("definition", [keyword, augmented, unknown_function, extra_argument, branch])
def test_unsupported_syntax_is_refused_not_dropped(definition):
    with pytest.raises(SyntaxError, match=r"activation mine: `.+` is not supported"):
        emit_visitor(BuiltIn("mine", (), definition), "Mine")


def awkward(gate, ops):
    """Has a docstring, a negative number, repeated terms, and the epilogue's own names."""
    b = 0.5 * gate
    c = -3.0 * gate + b * b
    accum = ops.tanh(0.5 * c) + 0.5 * gate
    return accum / (2 - b)


def test_a_visitor_computes_its_definition_and_the_derivative(tmp_path):
    (tmp_path / "main.cpp").write_text(
        "#include <cmath>\n#include <cstdio>\n#include <functional>\n#define CUTLASS_DEVICE\n"
        "namespace cutlass { using std::plus, std::minus, std::multiplies, std::divides; }\n"
        "template <class T> struct Slopes { T y, gate, value; };\n"
        "struct Math { using Scalar = double; static double tanh(double x) { return std::tanh(x); } };\n"
        + emit_visitor(BuiltIn("awkward", (), awkward), "Awkward")
        + "int main() { const auto [y, gate, value] = Awkward::differentiate<Math>(0.25, 3.0, 0.5, -1.0);\n"
        'std::printf("%a %a %a %a", Awkward::visit<Math>(0.25, 3.0, 0.5, -1.0), y, gate, value); }'
    )
    subprocess.run(["c++", "-std=c++17", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], check=True, capture_output=True).stdout
    branches = torch.tensor([0.25 + 0.5, 3.0 - 1.0], dtype=torch.float64, requires_grad=True)
    y = awkward(branches[0], torch) * branches[1]
    y.backward()
    expected = [y.item(), y.item(), *branches.grad.tolist()]
    assert [*map(float.fromhex, printed.decode().split())] == pytest.approx(expected, rel=1e-13)
