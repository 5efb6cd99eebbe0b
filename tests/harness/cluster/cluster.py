"""The cluster as a test sees it. The test itself stays outside, and reaches in."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from tests.harness.cluster import files, linux
from tests.harness.cluster.network import Switch, address_in, tool
from tests.harness.cluster.processes import processes_beside, wait_until

HERE = Path(__file__).resolve().parent
SUBNET = "10.77.0.0/16"
PRIVATE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/home", "/etc", "/opt", "/run")
SCRIPT = (sys.executable, "-E", "-S", "-B")


@functools.cache
def unavailable_reason():
    """Why no cluster can run on this machine, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the test cluster needs root on Linux"
    for program in ("sshd", "ssh", "ip", "bridge", "nft", "nsenter", "unshare"):
        if not tool(program):
            return f"the test cluster needs {program} (openssh-server, iproute2, nftables)"
    trial = [tool("unshare"), "--net", "--mount", "--pid", "--fork", "--mount-proc"]
    done = subprocess.run([*trial, tool("ip"), "link", "add", "type", "veth"], capture_output=True)
    if done.returncode:
        return f"the test cluster cannot make namespaces: {done.stderr.decode().strip()}"
    return None


class Cluster:
    """Hosts node1..nodeN with sshd, and a head without one. All run as root unless told.

    Each has its own network, name, pid table, boot id and PRIVATE_FOLDERS. The rest of the file
    system is the real one, like an NFS mount. The checkout, the interpreter, `shared` and the
    folders in `visible` are seen everywhere, wherever they lie.
    """

    home = Path("/home/lab")

    def __init__(self, n, shared_home=False, visible=()):
        self.names = [f"node{number}" for number in range(1, n + 1)]
        self._hosts = ["head", *self.names]
        self._root = Path(tempfile.mkdtemp(prefix="cluster-")).resolve()
        self.shared = self._root / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        self.hostfile = self.shared / "hostfile"
        self.hostfile.write_text("".join(f"{name} slots=1\n" for name in self.names))
        self.env = {
            "PATH": files.PATH.replace(":", f":{Path(sys.executable).parent}:", 1),
            "HOME": str(self.home),
            "USER": "root",
            "LOGNAME": "root",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
        }
        self._uids = {}
        self._children = []
        self._pids = {}
        wanted = [HERE.parents[1], sys.prefix, sys.base_prefix, self.shared, *visible]
        found = {form(path) for path in wanted for form in (os.path.abspath, os.path.realpath)}
        self._visible = sorted(found - {"/", "/usr", "/usr/local"})
        try:
            self._make_namespaces(shared_home)
            self._furnish()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._finalizer()

    def address(self, name):
        return address_in(SUBNET, name)

    def path(self, name, path):
        """The test's way to a private file of a host. Do not resolve() it."""
        path = self.home / path
        if not any(map(path.is_relative_to, PRIVATE_FOLDERS)):
            raise ValueError(f"{path} belongs to the real machine, not to {name}")
        return self._top(name) / path.relative_to("/")

    def bin(self, name):
        """A folder that comes first on the host's PATH. The host sees it as /usr/local/sbin."""
        return self._root / "hosts" / name / "bin"

    def argv(self, name, argv, cwd=None, user=None):
        """A command line that runs `argv` on the host, for starting with `env` on a terminal.

        It passes on signals and the exit status. `real_pid` finds the command behind it.
        """
        relay = [*SCRIPT, str(HERE / "relay.py"), str(self._pids[name])]
        return [*relay, *self._enter(name, argv, cwd, user)]

    def real_pid(self, pid):
        """The pid of the command itself, given that of a process started from `argv`."""
        children = Path(f"/proc/{pid}/task/{pid}/children")
        return int(wait_until(children.read_text, "the command to start").split()[0])

    def popen(self, name, argv, env=None, cwd=None, user=None, **options):
        """Start `argv` on the host, in a new session. Its `pid` and status are the command's own.

        `env` is laid over `self.env`; a value of None removes the variable.
        """
        merged = {**self.env, **self._login_variables(user), **(env or {})}
        options["env"] = {key: str(value) for key, value in merged.items() if value is not None}
        options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("start_new_session", True)
        command = self._enter(name, argv, cwd, user)
        linux.fork_into_pid_table_of(self._pids[name])
        try:
            child = subprocess.Popen(command, **options)
        finally:
            linux.fork_into_pid_table_of("self")
        self._children[:] = [*(old for old in self._children if old.returncode is None), child]
        return child

    def run(self, name, argv, *, input=None, timeout=120, check=False, text=True, **options):
        """Like subprocess.run, with the output captured as text."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        options.pop("capture_output", None)
        with self.popen(name, argv, text=text, **options) as child:
            try:
                stdout, stderr = child.communicate(input, timeout)
            finally:
                child.kill()
        if check and child.returncode:
            raise RuntimeError(f"{argv} ended with {child.returncode} on {name}: {stderr}")
        return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)

    def processes(self, name):
        """The host's live processes, other than its init and its listening sshd."""
        sshd = self._sshd_pid(name)
        return [each for each in processes_beside(self._pids[name]) if each.host_pid != sshd]

    def pids_named(self, name, *kernel_names):
        return [each.pid for each in self.processes(name) if each.name in kernel_names]

    def cut(self, name):
        """Pull all of the host's cables."""
        self._switch.set_cables(name, "down")

    def mend(self, name):
        self._switch.set_cables(name, "up")
        wait_until(lambda: self._switch.is_forwarding(name), f"the link of {name}")
        for host in self._hosts:  # an address look-up that is about to fail would fail new traffic
            target = ["all"] if host == name else ["to", self.address(name)]
            self.run(host, ["ip", "neigh", "flush", *target])

    def cut_from_head(self, name):
        """Silently drop what passes between the head and this node, and nothing else."""
        self._switch.drop_between("head", name)

    def cut_between(self, one, other):
        self._switch.drop_between(one, other)

    def mend_between(self, one, other):
        self._switch.pass_between(one, other)

    def limit_rate(self, name, rate, incoming=False):
        """Hold what the host sends, or gets, to a rate such as "200mbit". None lifts the limit."""
        self._switch.limit_rate(name, rate, incoming)

    def bytes_sent(self, name):
        rows = Path(f"/proc/{self._pids[name]}/net/dev").read_text().splitlines()
        return sum(int(row.split()[9]) for row in rows if "eth0:" in row)

    def mend_from_head(self, name):
        self._switch.pass_between("head", name)

    def add_network(self, subnet, interfaces):
        """Join the hosts in {host: interface name} by a new bridge. Returns {host: address}."""
        return self._switch.add_network(subnet, interfaces)

    def reboot(self, name):
        """Kill every process, empty /tmp and /dev/shm, and return when sshd is back."""
        self.run(name, ["sh", "-c", "kill -KILL -1"])  # at one stroke, so that none can react
        wait_until(lambda: not processes_beside(self._pids[name]), f"{name} to go down")
        spare = [self._top(name) / path.lstrip("/") for path in self._visible]
        for folder in ("/tmp", "/dev/shm"):
            files.empty(self.path(name, folder), spare)
        files.new_boot_id(self._top(name))
        self._start_sshd([name])

    def configure_sshd(self, name, text):
        """Restart the host's sshd with these settings ahead of the usual ones. Sessions live on."""
        self.path(name, "/etc/ssh/sshd_config").write_text(f"{text}\n{files.SSHD_CONFIG}")
        sshd = self._sshd_pid(name)

        def listeners():
            return [each for each in processes_beside(self._pids[name]) if each.host_pid == sshd]

        for listener in listeners():
            os.kill(listener.pid, signal.SIGTERM)
        wait_until(lambda: not listeners(), "sshd to stop")
        self._start_sshd([name])

    def sshd_log(self, name):
        return self.path(name, "/run/sshd.log").read_text()

    def set_shell(self, name, path, user="root"):
        files.edit_account(self.path(name, "/etc/passwd"), user, 6, str(path))

    def add_user(self, name):
        """Add an unprivileged user to all hosts, able to ssh between them. Returns the home."""
        uid = self._uids[name] = 42000 + len(self._uids)
        home, key = Path("/home", name), files.KeyPair()
        for host in self._hosts:
            files.add_account(self._top(host), name, uid)
            files.fill_home(self.path(host, home), uid, key, self._known_hosts)
        return home

    def _top(self, name):
        if not self._finalizer.alive:
            raise RuntimeError("the cluster is closed")
        return Path(f"/proc/{self._pids[name]}/root")

    def _login_variables(self, user):
        if user in (None, "root"):
            return {}
        return {"HOME": f"/home/{user}", "USER": user, "LOGNAME": user}

    def _enter(self, name, argv, cwd, user):
        command = [tool("nsenter"), f"--target={self._pids[name]}"]
        command += ["--net", "--mount", "--uts", "--ipc"]
        if user not in (None, "root"):
            command += [f"--setuid={self._uids[user]}", f"--setgid={self._uids[user]}"]
        command += [tool("env"), f"--chdir={cwd or self.shared}"]
        command += [f"{key}={value}" for key, value in self._login_variables(user).items()]
        return [*command, *map(os.fspath, argv)]

    def _make_namespaces(self, shared_home):
        plan = {
            "root": str(self._root),
            "hosts": self._hosts,
            "shared_home": shared_home,
            "visible": self._visible,
        }
        keeper = subprocess.Popen(
            [*SCRIPT, HERE / "keeper.py", json.dumps(plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _tear_down, keeper, self._children, os.getpid())
        while len(self._pids) <= len(self._hosts):
            name, pid = (keeper.stdout.readline().decode() or "failed 0").split()
            if name == "failed":
                raise RuntimeError("the cluster's namespaces could not be made; see stderr")
            self._pids[name] = int(pid)

    def _furnish(self):
        addresses = {name: self.address(name) for name in self._hosts}
        host_keys = {name: files.KeyPair() for name in self._hosts}
        self._known_hosts = "".join(
            f"{name},{addresses[name]} {host_keys[name].public}\n" for name in self.names
        )
        key = files.KeyPair()
        for name in self._hosts:
            files.fill_etc(self._top(name), name, addresses, host_keys[name], self.home)
            files.fill_home(self.path(name, self.home), 0, key, self._known_hosts)
            files.new_boot_id(self._top(name))
        self._switch = Switch(self._pids)
        self._switch.add_network(SUBNET, dict.fromkeys(self._hosts, "eth0"))
        self._start_sshd(self.names)
        wait_until(lambda: self._switch.is_forwarding(self._hosts[-1]), "the links")

    def _start_sshd(self, names):
        starting = {}
        for name in set(names) - {"head"}:
            self.path(name, "/run/sshd.pid").unlink(missing_ok=True)
            starting[name] = self.popen(name, [tool("sshd"), "-E", "/run/sshd.log"], cwd="/")
        for name, sshd in starting.items():
            if sshd.wait():
                raise RuntimeError(f"sshd did not start on {name}: {self.sshd_log(name)}")
            # It writes the file once it listens.
            wait_until(functools.partial(self._sshd_pid, name), f"sshd on {name}")

    def _sshd_pid(self, name):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self.path(name, "/run/sshd.pid").read_text())
        return None


def _tear_down(keeper, children, owner):
    if os.getpid() != owner:
        return
    with contextlib.suppress(BrokenPipeError):
        os.write(keeper.stdin.fileno(), b"\n")  # a fork of ours may hold the pipe open
    for child in children:  # a pid table cannot end while it holds a zombie of ours
        child.kill()
        child.wait()
    keeper.communicate()
