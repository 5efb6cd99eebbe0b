import pytest

from tests.harness.files import Project


@pytest.fixture
def project(lab):
    return Project(lab)


@pytest.fixture
def alone(make_lab):
    """A project with one host."""
    return Project(make_lab(1))
