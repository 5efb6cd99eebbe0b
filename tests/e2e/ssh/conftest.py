import pytest

from tests.e2e.ssh.support import quicken
from tests.harness.cluster.fixtures import make_cluster  # noqa: F401
from tests.harness.prompts import terminal  # noqa: F401


@pytest.fixture
def cluster(make_cluster):  # noqa: F811
    return quicken(make_cluster(2))
