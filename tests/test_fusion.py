import numpy as np
import pytest

from wsi_engine.analysis.fusion import vote

TILES = np.array([[0.40, 0.35, 0.25, 0], [0.40, 0.35, 0.25, 0], [0, 0.45, 0, 0.55]], np.float32)


@pytest.mark.parametrize(("rule", "expected"), [("majority", 0), ("sum", 1), ("max", 3)])
def test_the_rules_differ(rule, expected):
    assert vote(TILES, rule) == expected


@pytest.mark.parametrize("rule", ["majority", "sum", "max"])
@pytest.mark.parametrize("tied", [(0, 1), (1, 2), (2, 3), (0, 1, 2, 3)])
def test_a_tie_goes_to_the_more_severe_class(rule, tied):
    assert vote(np.eye(4, dtype=np.float32)[list(tied)], rule) == max(tied)
