"""Wrap policies that are safe under FSDP1 and FSDP2, and a preview of what they make.

Training code imports this package, so it loads nothing of the launcher.
"""

from sshlaunch.fsdp._errors import ExpertMismatch, PolicyError
from sshlaunch.fsdp._plan import plan, suggest_min_params
from sshlaunch.fsdp._policy import Policy, by_size, by_type, hybrid, per_expert
from sshlaunch.fsdp._report import Plan, Unit, compare

__all__ = [
    "ExpertMismatch",
    "Plan",
    "Policy",
    "PolicyError",
    "Unit",
    "by_size",
    "by_type",
    "compare",
    "hybrid",
    "per_expert",
    "plan",
    "suggest_min_params",
]
