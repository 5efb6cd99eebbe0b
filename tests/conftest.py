"""Two levels of real parts: embedded SSH servers, and OpenSSH hosts in namespaces."""

import pytest

from tests.harness.cluster import unavailable_reason
from tests.harness.cluster.fixtures import make_cluster  # noqa: F401
from tests.harness.cluster.processes import let_children_get_signals
from tests.harness.launcher import Launcher


def pytest_configure():
    let_children_get_signals()


def pytest_report_header():
    reason = unavailable_reason()
    return [f"tests on OpenSSH hosts cannot run: {reason}"] if reason else []


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Take the mark off the first case of a test that is `slow(except_first=True)`."""
    seen = set()
    for item in items:
        test, mark = item.nodeid.partition("[")[0], item.get_closest_marker("slow")
        if mark and mark.kwargs.get("except_first") and test not in seen:
            item.own_markers.remove(mark)
        seen.add(test)


@pytest.fixture
def local(tmp_path):
    """A launcher on this machine, whose jobs run with --local 2."""
    launcher = Launcher(tmp_path.resolve())
    yield launcher
    launcher.close()


@pytest.fixture
def make_lab(make_cluster):  # noqa: F811
    """Makes a launcher on the head of a new cluster. Takes the arguments of Cluster."""

    def make(n=2, **options):
        cluster = make_cluster(n, **options)
        return Launcher(cluster.shared, cluster)

    return make


@pytest.fixture
def lab(make_lab):
    return make_lab()
