"""Expanding and folding Slurm host lists."""

import pytest
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from hypothesis import given
from hypothesis import strategies as st

from preflight import PreflightError
from preflight.model import hostlist


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("n[008-010],gpu7", ["n008", "n009", "n010", "gpu7"]),
        ("b, a\nb", ["b", "a"]),
        ("r[0-1]_n[1,3]", ["r0_n1", "r0_n3", "r1_n1", "r1_n3"]),
        ("n[01-02]-int", ["n01-int", "n02-int"]),
        ("n[9-10].example.org", ["n9.example.org", "n10.example.org"]),
    ],
)
def test_a_host_list_expands_in_the_order_written(written, names):
    assert hostlist.expand(written) == names


@pytest.mark.parametrize(
    "written", ["", "n[1-", "n]", "n[3-1]", "@gpu", "n*", "a!b", "-x", "n[a]", "n[1-03]"]
)
def test_a_list_that_slurm_would_refuse_is_refused(written):
    with pytest.raises(PreflightError, match="host list"):
        hostlist.expand(written)


@pytest.mark.parametrize("written", ["n[1-999999999]", "a[1-999]b[1-999]", "a[1-60000],b[1-60000]"])
def test_a_huge_list_is_refused(written):
    with pytest.raises(PreflightError, match="100,000"):
        hostlist.expand(written)


def test_fold_puts_no_text_after_a_bracket():
    assert hostlist.fold(["n007", "n019", "n008", "r1-ib", "r2-ib"]) == "n[007-008,019],r1-ib,r2-ib"


NAMES = st.builds(
    lambda prefix, first, count, width, suffix: {
        f"{prefix}{number:0{width}}{suffix}" for number in range(first, first + count)
    },
    st.sampled_from(["n", "n", "r1-n", "r2-n"]),
    st.sampled_from([0, 5, 9, 10, 95, 99, 995]),
    st.integers(1, 12),
    st.integers(1, 4),
    st.sampled_from(["", "", "-a"]),
)


@given(st.lists(NAMES, min_size=1, max_size=5).map(lambda sets: set().union(*sets)))
def test_fold_and_expand_agree_with_clustershell(names):
    folded = hostlist.fold(names)
    assert set(hostlist.expand(folded)) == set(NodeSet(folded, resolver=RESOLVER_NOGROUP)) == names
    assert set(hostlist.expand(str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP)))) == names


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("a" * 251 + "[1-100]", "253"),
        ("a" + "[1]" * 1000, "253"),
        ("a," * 600_000, "1,048,576"),
    ],
    ids=["name", "brackets", "list"],
)
def test_a_long_text_is_refused(written, cause):
    with pytest.raises(PreflightError, match=cause):
        hostlist.expand(written)


def test_a_range_may_outgrow_its_padding_as_in_slurm():
    assert hostlist.expand("n[08-101]") == [f"n{number:02}" for number in range(8, 102)]
