"""The script that owns a cluster's namespaces. They last until its stdin ends.

    keeper            outside; removes the cluster's folder at the very end
      switch          process 1 of an outer pid table, in the network that holds the bridges
        one init      for each host, with every namespace of its own

When the switch exits, the kernel kills all that is nested in its pid table, so no way of dying
leaves a host behind. Each of them prints `NAME PID` when ready, with the pid as seen from outside.
"""

import json
import os
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path

import linux

ON_DISK = {"/tmp": "tmp", "/var/tmp": "var-tmp", "/home": "home", "/usr/local/sbin": "bin"}


def fork(function, *args):
    pid = os.fork()
    if pid == 0:
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
            os.write(1, b"failed 0\n")
        finally:
            os._exit(0)
    return pid


def announce(name, pid):
    os.write(1, f"{name} {pid}\n".encode())


def set_ipv6(**settings):
    folder = Path("/proc/sys/net/ipv6/conf/default")
    if folder.exists():
        for name, value in settings.items():
            (folder / name).write_text(str(value))


def hold(path):
    """A name for `path` that still works when a mount has covered it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def overlay(folder):
    """Let the host change `folder` for itself alone, and open its top to all users."""
    layer = Path("/run/layers", folder.strip("/").replace("/", "-"))
    for part in ("upper", "work"):
        (layer / part).mkdir(parents=True)
    options = f"lowerdir={hold(folder)},upperdir={layer}/upper,workdir={layer}/work"
    linux.mount("overlay", folder, "overlay", 0, options)


def closed_ancestors(paths):
    """Folders such as a 0700 /root, which would hide the interpreter from other users."""
    parents = {parent for path in paths for parent in Path(path).parents}
    replaced = [*ON_DISK, "/run", "/dev/shm"]
    return sorted(
        str(parent)
        for parent in parents
        if not parent.stat().st_mode & 0o001 and not any(map(parent.is_relative_to, replaced))
    )


def mount_private_folders(name, plan):
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    linux.mount("proc", "/proc", "proc")
    linux.mount("sysfs", "/sys", "sysfs")  # or /sys/class/net would list the real interfaces
    sources = {}
    for target, part in ON_DISK.items():
        owner = "head" if part == "home" and plan["shared_home"] else name
        source = Path(plan["root"], "hosts", owner, part)
        source.mkdir(parents=True, exist_ok=True)
        source.chmod(0o1777 if part.endswith("tmp") else 0o755)
        sources[target] = hold(source)
    sources.update((path, hold(path)) for path in sorted(plan["visible"]))
    closed = closed_ancestors(plan["visible"])

    linux.mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
    linux.mount("tmpfs", "/dev/shm", "tmpfs")
    for folder in sorted({"/etc", "/opt", *closed}):
        if os.path.isdir(folder):
            overlay(folder)
    for target, source in sources.items():
        os.makedirs(target, exist_ok=True)
        linux.mount(source, target, flags=linux.BIND | linux.RECURSIVE)
    os.mkdir("/run/sshd")
    Path("/run/boot_id").touch()
    linux.mount("/run/boot_id", "/proc/sys/kernel/random/boot_id", flags=linux.BIND)


def init(name, plan):
    outside_pid = os.readlink("/proc/self")
    mount_private_folders(name, plan)
    socket.sethostname(name)
    set_ipv6(accept_dad=0, router_solicitations=0)  # 200 hosts would flood the bridge
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # survives exec: the kernel reaps our orphans
    announce(name, outside_pid)
    os.closerange(0, 3)
    os.execv("/bin/sleep", ["init", "infinity"])


def host(name, plan):
    linux.unshare(linux.NEWNET | linux.NEWNS | linux.NEWUTS | linux.NEWIPC | linux.NEWPID)
    fork(init, name, plan)


def switch(plan):
    linux.unshare(linux.NEWNET)
    set_ipv6(disable_ipv6=1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    announce("switch", os.readlink("/proc/self"))
    for name in plan["hosts"]:
        fork(host, name, plan)
    os.read(0, 1)


def main():
    plan = json.loads(sys.argv[1])
    os.umask(0o022)
    try:
        linux.unshare(linux.NEWPID)
        os.waitpid(fork(switch, plan), 0)
    finally:
        shutil.rmtree(plan["root"], ignore_errors=True)


if __name__ == "__main__":
    main()
