import contextlib
import os

import pytest

from tests.harness.cluster import Cluster, unavailable_reason


def require_cluster():
    """Skip where no cluster can run. In CI that is a failure, so that it cannot go unnoticed."""
    if reason := unavailable_reason():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def make_cluster():
    """A factory with Cluster's arguments. Its clusters end with the test."""
    require_cluster()
    with contextlib.ExitStack() as stack:
        yield lambda n=2, **options: stack.enter_context(Cluster(n, **options))
