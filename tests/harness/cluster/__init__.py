"""A throwaway cluster of real OpenSSH hosts in Linux namespaces."""

from tests.harness.cluster.cluster import Cluster, unavailable_reason
from tests.harness.cluster.processes import Process

__all__ = ["Cluster", "Process", "unavailable_reason"]
