import re
import runpy
from pathlib import Path

import primus_kernels

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_examples_run(tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", README, re.DOTALL)))
    assert runpy.run_path(str(script))["output"].isfinite().all()


def test_every_public_name_is_shown():
    assert [name for name in primus_kernels.__all__ if not re.search(rf"\b{name}\b", README)] == []
