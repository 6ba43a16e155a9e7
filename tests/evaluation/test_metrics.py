import pytest

from redraft.evaluation.metrics import aup, wilson


def test_aup_equals_the_reference_and_drops_points_that_lose_five():
    assert aup([(4, 90), (2, 92), (6, 88)], 93) == pytest.approx(511.3685, abs=1e-4)
    assert aup([(2, 92), (4, 90), (6, 88), (9, 86.9)], 93) == pytest.approx(511.3685, abs=1e-4)
    assert aup([(3, 0)], 0) == 0


def test_wilsons_interval():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
