"""What users have stored keeps opening. `stored/version1` was written by release 5cb4ea8."""

import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import stored_models
import torch
from support import recorded_layers, run_python

import cutlass_glu

FOLDERS = sorted((Path(__file__).parent / "stored").iterdir())
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_is_the_model(model, folder):
    stored = torch.load(folder / "tensors.pt")
    with recorded_layers() as calls:
        torch.testing.assert_close(model(stored["x"]), stored["out"])
    assert [given.recompute for given in calls] == [False, False, False, True]
    torch.testing.assert_close(model.state_dict(), stored["state"], rtol=0, atol=0)
    assert model[3].activation.name == (folder / "gate.txt").read_text().strip()


def our_names(model):
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    return {
        text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and "cutlass_glu" in text
    }


@each_version
def test_a_pickled_model_opens_and_is_saved_with_public_names(folder):
    model = torch.load(folder / "model.pt", weights_only=False)
    assert_is_the_model(model, folder)
    assert our_names(model) == {"cutlass_glu GLU", "cutlass_glu GatedMLP", "cutlass_glu restore"}
    assert_is_the_model(pickle.loads(pickle.dumps(model)), folder)
    cutlass_glu.unpatch(model)
    assert (type(model[0]), set(vars(model[0]))) == (stored_models.Split, set(vars(stored_models.Split())))


@each_version
def test_a_pickled_model_opens_in_a_process_that_has_imported_nothing(folder, tmp_path):
    (script := tmp_path / "load.py").write_text(
        "import sys, torch\n"
        "sys.path[:0] = sys.argv[2:]\n"
        "stored = torch.load(f'{sys.argv[1]}/tensors.pt')\n"
        "model = torch.load(f'{sys.argv[1]}/model.pt', weights_only=False)\n"
        "print(torch.allclose(model(stored['x']), stored['out'], atol=1e-5))\n"
    )
    homes = Path(cutlass_glu.__file__).parents[1], Path(__file__).parent
    assert run_python(script, folder, *homes) == "True\n"


@each_version
def test_a_state_dict_loads(folder):
    model = stored_models.new_model()
    model.load_state_dict(torch.load(folder / "tensors.pt")["state"])
    assert_is_the_model(model, folder)


@each_version
@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 wrote the program")
def test_an_exported_program_runs(folder):
    cutlass_glu.gate(stored_models.capped)
    program, stored = torch.export.load(folder / "program.pt2"), torch.load(folder / "tensors.pt")
    assert sum("cutlass_glu" in str(node.target) for node in program.graph.nodes) == 4
    torch.testing.assert_close(program.module()(stored["x"]), stored["out"])


def test_a_later_format_is_refused_by_name():
    with pytest.raises(ValueError, match="holds a gate in format 3, and this cutlass_glu reads up to 2"):
        cutlass_glu.restore(3, "gate", {})


@pytest.mark.parametrize("damage", [{"name": "a; b"}, {"result": "0"}, {"steps": [["cube", ["gate"]]]}])
def test_a_damaged_gate_is_refused(damage):
    restore, (version, kind, data) = cutlass_glu.gate(stored_models.capped).__reduce__()
    with pytest.raises(ValueError, match="is damaged"):
        restore(version, kind, data | damage)
