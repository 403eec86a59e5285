import re
from pathlib import Path

import pytest
import torch
from support import layer

import cutlass_glu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {
    f"{page.stem}-{index}": sample
    for page in PAGES
    for index, sample in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name):
    tensors, mlp = layer(5, 16, 24, dtype=torch.float32), cutlass_glu.GatedMLP(16, 24)
    mlp.gate_up_proj = torch.nn.Linear(16, 48)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GLU())
    expected = model(tensors.x)
    names = {"torch": torch, "cutlass_glu": cutlass_glu, "mlp": mlp, "model": model, "dout": tensors.x}
    exec(SAMPLES[name], names | tensors._asdict())
    torch.testing.assert_close(model(tensors.x), expected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
