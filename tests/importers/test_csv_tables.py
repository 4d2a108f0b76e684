"""Tests the reading of CSV tables: delimiters, number formats, units and errors."""

import pytest

from preflight.importers.files import read_results
from preflight.model.errors import PreflightError
from tests.support.messages import mentions

HEADER = "node,component,metric,value,unit\n"
PLAIN = HEADER + "n1,gpu0,copy,1302.5,GB/s\nn1,gpu0,copy,987,GB/s\nn2,gpu0,copy,1250,GB/s\n"
SEMICOLONS = PLAIN.replace(",", ";")
SAVED = {
    "tabs": PLAIN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": PLAIN.replace("1302.5", '"1302,5"'),
    "German thousands": SEMICOLONS.replace("1302.5", "1.302,5").replace("1250", "1.250"),
    "English thousands": PLAIN.replace("1302.5", '"1,302.5"').replace("1250", '"1,250"'),
    "French thousands": SEMICOLONS.replace("1302.5", "1\N{NARROW NO-BREAK SPACE}302,5"),
    "exponents": PLAIN.replace("1302.5", "1.3025E+03"),
    "letter case": PLAIN.replace(HEADER, HEADER.title()).replace("gpu0,copy,9", "GPU0,Copy,9"),
    "title and blank rows": "Burn-in, rack 4\n,,,,\n\n" + PLAIN.replace("n2", ",,,,\n\nn2"),
    "Excel's hint": "sep=;\r\n" + SEMICOLONS.replace("\n", "\r\n"),
    "spaces": PLAIN.replace(",", " , "),
    "grep's colours": PLAIN.replace("copy,9", "\x1b[01;31m\x1b[Kcopy\x1b[m\x1b[K,9"),
    "joined files": PLAIN.replace("n2", HEADER + "n2"),
    "mixed units": PLAIN.replace("1250,GB/s", "10000,Gb/s").replace("987,GB", "987000,MB"),
    "unit in the header": PLAIN.replace(",unit", " (GB/s)").replace(",GB/s", ""),
    "unit in the cell": PLAIN.replace(",unit", "").replace(",GB/s", " GB/s"),
    "other columns": "".join(f"x,{line},y\n" for line in PLAIN.splitlines()),
}


@pytest.fixture
def read(tmp_path):
    def read(*texts, encoding="utf-8", **options):
        paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode(encoding))
        return read_results(paths, **options)

    return read


def values(loaded):
    return [
        (result.node, m.component, m.metric, m.samples, m.unit)
        for result in loaded.results
        for m in result.measurements
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("way", SAVED)
def test_every_format_and_encoding_gives_the_same_values(read, way, encoding):
    assert values(read(SAVED[way], encoding=encoding)) == [
        ("n1", "gpu0", "copy", [1302.5, 987], "GB/s"),
        ("n2", "gpu0", "copy", [1250], "GB/s"),
    ]


def test_several_files_agree_on_names_and_units(read):
    loaded = read(HEADER + "n1,,step,1.5,s", HEADER + "n2,,Step,1500,ms")
    assert [row[1:] for row in values(loaded)] == [("node", "step", [1.5], "s")] * 2


@pytest.mark.parametrize(
    ("unit", "plain", "flagged"),
    [
        *((unit, "lower", "lower") for unit in ("ms", "Seconds", "\N{MICRO SIGN}s", "s/iter")),
        *((unit, "higher", "higher") for unit in ("GB/s", "Gbps", "TFLOPS", "images/sec")),
        ("", "higher", "lower"),
    ],
)
def test_the_unit_decides_whether_higher_is_better(read, unit, plain, flagged):
    for flag, better in (False, plain), (True, flagged):
        (result,) = read(f"{HEADER}n1,,m,2,{unit}", lower_is_better=flag).results
        assert result.measurements[0].better == better


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (PLAIN.replace("987", "fast"), "line 3: .*'fast'"),
        (PLAIN.replace("987", "-987"), "line 3: .*'-987'"),
        (PLAIN.replace("987", "9e99"), "line 3: .*'9e99'.* large"),
        (PLAIN.replace("1302.5", "1302,5"), "line 2: .*1302,5.* quotes"),
        (HEADER + "n1,gpu0,copy,1302,5", "line 2: .*decimal point"),
        (PLAIN.replace("1302.5", '"1,302"'), r"line 2: .*'1,302'.* 1\.302.* 1302"),
        (SEMICOLONS.replace("1302.5", "1.302"), r"line 2: .*'1\.302'.* 1302"),
        (PLAIN.replace("987,GB/s", "987,ms"), "line 3: .*'ms'.*'GB/s'"),
        (PLAIN.replace("987,GB/s", "987,gb/s"), "line 3: .*'gb/s'.*'GB/s'"),
        (PLAIN.replace("n2", ""), "line 4: .* node"),
        (PLAIN.replace("value", "perf"), "column.* value"),
        (PLAIN.replace("unit", "value"), "line 1: .*columns.* value"),
        (HEADER, "no row"),
        (HEADER + "n1,,m,1,\n" * 10_001, "line 10002: .*10,000 samples"),
        (HEADER + "n1,,m,1,\n" * 600_000, "500,000"),
    ],
    ids=lambda text: text[-24:],
)
def test_an_invalid_table_is_rejected_with_the_cause(read, text, pattern):
    with pytest.raises(PreflightError, match=f"0.csv: .*{pattern}"):
        read(text)


def test_a_row_without_a_value_is_skipped_and_not_read_as_zero(read):
    loaded = read(PLAIN.replace("1250", "#N/A") + "Measured on Monday\n")
    assert [result.node for result in loaded.results] == ["n1"]
    no_value, no_row = sorted(m.reason for m in loaded.skipped)
    assert mentions(no_value, "line 4", "n2", "gpu0", "copy")
    assert mentions(no_row, "line 5")


def test_a_row_of_totals_is_skipped(read):
    loaded = read(PLAIN + "Total,,,3539.5,\nAverage,gpu0,copy,1180,GB/s\n")
    assert ([result.node for result in loaded.results], len(loaded.skipped)) == (["n1", "n2"], 2)
