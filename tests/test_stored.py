"""Model files from every format version still open and give the answers that they gave. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

from coldbelief import load

FILES = sorted(Path(__file__).with_name("stored").glob("*/*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_gives_its_answers(path):
    with np.load(path.with_suffix(".npz")) as case:
        answers = getattr(load(path), str(case["method"]))(case["X"])
        np.testing.assert_allclose(answers, case["expected"], rtol=1e-3, atol=1e-4)
