from sshlaunch.hosts.node import NodeReport
from sshlaunch.plan.model import NodePlan, Plan
from sshlaunch.spec.model import Command, Host, JobSpec, Origin


def spec_of(size, **fields):
    hosts = tuple(Host(f"node{rank}") for rank in range(size))
    return JobSpec(Command("program", ("true",)), hosts, Origin("/", "/", ()), **fields)


def plan_of(size, attempt=0, launch="a"):
    nodes = [
        NodePlan(
            n,
            f"node{n}",
            None,
            None,
            f"job.{attempt}.{launch}-{n}",
            f"192.0.2.{n + 1}",
            "eth0",
            1,
            n,
            "",
            "/",
            [],
        )
        for n in range(size)
    ]
    return Plan("job", attempt, "192.0.2.1", 20000, False, nodes)


def node(phase="running", stop=None, marks=None, has_restart_data=None, **status):
    status = {"started": True, "epoch": [0, ""], "steered": True, "phase": phase, **status}
    status["stop"] = stop and {"reason": stop, "code": 143}
    drained = phase == "finished"
    return NodeReport(
        "", status, marks or {}, True, 1, True, drained=drained, has_restart_data=has_restart_data
    )
