"""Reads the system settings that affect a job."""

from __future__ import annotations

import os
import pwd

SYSTEMD_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
YES = ("yes", "true", "on", "1")


def read_settings(path: str) -> dict[str, str]:
    """The NAME=VALUE lines of a file, if there is one."""
    try:
        with open(path, errors="replace") as file:
            pairs = [line.split("=", 1) for line in file if "=" in line]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, value in pairs}


def logind_hazards() -> list[str]:
    """Return the logind settings that would harm a job at logout.

    RemoveIPC is harmless: it acts only after the user's last process in a session has ended.
    """
    settings = _logind_settings()
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = ""
    only = settings.get("KillOnlyUsers", "").split()
    kills = user in only if only else settings.get("KillUserProcesses", "no").lower() in YES
    spared = user in settings.get("KillExcludeUsers", "root").split()
    return ["KillUserProcesses"] if kills and not spared else []


def _logind_settings() -> dict[str, str]:
    settings: dict[str, str] = {}
    drop_ins: dict[str, str] = {}
    for folder in SYSTEMD_FOLDERS:
        settings = read_settings(f"{folder}/logind.conf") or settings
        extra = f"{folder}/logind.conf.d"
        if os.access(extra, os.R_OK):
            drop_ins.update({n: f"{extra}/{n}" for n in os.listdir(extra) if n.endswith(".conf")})
    for name in sorted(drop_ins):
        settings.update(read_settings(drop_ins[name]))
    return settings
