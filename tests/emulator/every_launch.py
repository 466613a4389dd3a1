"""`make test-launches`: every kernel compiles and launches on every supported card."""

import pytest

from polycore.kernels.interface import MOST_DIRECTIONS
from tests.emulator.cards import REAL_CARDS
from tests.emulator.launches import DTYPES, SHAPES, check_launches


@pytest.mark.parametrize(
    ("sweep", "dtype", "directions", "kind"),
    [
        (sweep, dtype, directions, kind)
        for sweep, dtypes in DTYPES.items()
        for dtype in dtypes
        for directions in range(1 if sweep == "moments" else MOST_DIRECTIONS + 1)
        for kind in SHAPES
    ],
)
def test_on_every_card(sweep, dtype, directions, kind):
    for card in REAL_CARDS:
        check_launches(card, sweep, dtype, directions, kind)
