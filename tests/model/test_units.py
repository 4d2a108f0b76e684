import pytest

from preflight.model.units import format_number


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [
        (1253.4, 3, "1,253"),
        (999.7, 3, "1,000"),
        (12_534_000.2, 4, "12,534,000"),
        (47.912, 3, "47.9"),
        (0.00001234, 2, "0.000012"),
        (-1253.4, 4, "-1,253"),
        (0, 4, "0"),
    ],
)
def test_an_ordinary_figure_has_no_exponent(value, digits, text):
    assert format_number(value, digits) == text
