import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [name for name, code in EXAMPLES.items() if code])
def test_examples_run(page):
    exec(compile(EXAMPLES[page], page, "exec"), {"__name__": "example"})
