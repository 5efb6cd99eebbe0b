"""A plan for tests of what is said about a job."""

from sshlaunch.plan.model import NodePlan, Plan


def plan_of(size):
    nodes = [
        NodePlan(n, f"gpu{n + 1:02}", None, None, "", f"192.0.2.{n + 1}", "eth0", 1, n, "", "/", [])
        for n in range(size)
    ]
    return Plan("job", 0, "192.0.2.1", 20000, False, nodes)
