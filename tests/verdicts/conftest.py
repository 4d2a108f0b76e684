from contextlib import ExitStack

import pytest

from tests.support.lifecycle import Site


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Site(tmp_path, *args, **options))
