"""Host lists as people paste them, and as pages shorten them."""

import pytest

from preflight.model.errors import PreflightError
from preflight.model.hostlist import short_names
from preflight.model.placement import avoid_nodes, parse_nodes, require_nodes


@pytest.mark.parametrize(
    "text",
    [
        *(write("n[1-2],gpu7", k8s) for write in (avoid_nodes, require_nodes) for k8s in (0, 1)),
        "'n[1-2],gpu7'",
        '--nodelist="n[1-2],gpu7"',
        "\u201cn[1-2],gpu7\u201d",
        " #SBATCH --exclude=n[1-2],gpu7\r\n",
        "-w n[1-2],gpu7",
        "NodeList=n[1-2],gpu7",
    ],
)
def test_a_list_is_read_with_whatever_it_was_copied_with(text):
    assert parse_nodes(text) == ["n1", "n2", "gpu7"]


@pytest.mark.parametrize("text", ["--nodelist=n1 --exclude=n2", "--exclude=", "affinity: {}"])
def test_two_lists_or_none_are_refused(text):
    with pytest.raises(PreflightError):
        parse_nodes(text)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["n-001", "n-002"], ["n-001", "n-002"]),
        (["us-east-gpu-011.example", "us-east-gpu-012.example"], ["…011…", "…012…"]),
        (["us-east-gpu-1", "us-east-gpu-1-b"], ["…1", "…1-b"]),
        (["averylongname01", "averylongname02"], ["averylongname01", "averylongname02"]),
    ],
)
def test_long_names_lose_only_the_words_that_they_share(names, labels):
    assert list(short_names(names).values()) == labels
