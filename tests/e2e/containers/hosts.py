"""Gives the hosts of a test cluster real container runtimes, each host its own."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from tests.e2e.containers import image
from tests.harness.cluster import files
from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import ROOT, Launcher

APPTAINER = Path(os.environ.get("APPTAINER_PREFIX", ROOT / ".venv-apptainer"))
REGISTRY = "127.0.0.1:5000"  # on each host's own loopback
# Test hosts have no systemd, and root there may not be allowed to raise limits.
CONTAINERS_CONF = """\
[containers]
cgroups = "disabled"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
runtime = "crun"
[network]
network_config_dir = "/tmp/podman-networks"
"""
# Devices that a test adds must not appear on the real machine. FUSE is open, as on most nodes.
OWN_DEV = """
mkdir /run/dev && mount -t tmpfs -o mode=755 none /run/dev && cd /run/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/fuse /dev/fd /dev/std* .
chmod 666 fuse
mkdir shm pts && mount --bind /dev/shm shm && mount --bind /dev/pts pts
mount --move /run/dev /dev
"""
# In place of NVIDIA's toolkit, which would add the devices: it notes which GPUs Docker asks for.
NVIDIA_HOOK = r"""#!/bin/sh
grep -o 'NVIDIA_VISIBLE_DEVICES=[^"]*' config.json | tail -n 1 > /tmp/asked-for
"""
REGISTRY_CONF = f"""\
version: 0.1
storage: {{inmemory: {{}}}}
http: {{addr: "{REGISTRY}"}}
"""
STORAGE_CONF = """\
[storage]
driver = "overlay"
graphroot = "/var/tmp/podman"
runroot = "/run/podman-storage"
"""


class Site(Launcher):
    """A cluster whose nodes have one runtime, and the tiny image in it."""

    def __init__(self, cluster, runtime, user, images, engine_prefix=()):
        super().__init__(cluster.shared, cluster)
        self.runtime, self.user, self.images = runtime, user, images
        self._cgroup = f"sshlaunch-test-{uuid.uuid4().hex}"
        self._engines = {}
        self._engine_prefix = engine_prefix

    def equip(self):
        if self.user:
            self.cluster.add_user(self.user)
        for name in self.cluster.names:
            self._hide_runtimes(name)
            self.as_root(name, OWN_DEV)
            self.as_root(name, "mkdir -p /etc/containers")
            insecure = f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
            self.cluster.path(name, "/etc/containers/registries.conf").write_text(insecure)
            getattr(self, f"add_{self.runtime}")(name)
        self.image = self.add_image(self.images / "tiny")

    def start(self, *words, **options):
        return super().start(*words, **{"user": self.user, **options})

    def inside(self, *words, **options):
        return self.run("--image", self.image, *words, **options)

    def begin_inside(self, *words, **options):
        return self.begin("--image", self.image, *words, **options)

    def on(self, name, *argv, check=True):
        """As the user of the jobs."""
        return self.cluster.run(name, argv, user=self.user, check=check).stdout

    def as_root(self, name, text, *words):
        self.cluster.run(name, ["sh", "-ec", text, "sh", *words], check=True)

    def add_image(self, tree):
        """Give every node this root file system, and return what --image calls it."""
        if self.runtime == "apptainer":
            return str(tree)
        tag = f"localhost/{tree.name}:1"
        for name in self.cluster.names:
            self.load(name, image.pack(tree), tag)
        return tag

    def load(self, name, archive, tag, *changes):
        changes = [f"ENV PATH={image.PATH}", "ENV FROM_IMAGE=yes", 'ENTRYPOINT ["false"]', *changes]
        self.on(name, self.runtime, "import", *(f"--change={one}" for one in changes), archive, tag)

    def containers(self):
        if self.runtime == "apptainer":
            return []
        listing = (self.runtime, "ps", "--all", "--format={{.Names}}")
        return [one for name in self.cluster.names for one in self.on(name, *listing).split()]

    def leftovers(self):
        ours = ("dockerd", "containerd", "docker-registry", "catatonit", "podman pause")
        return [one for one in super().leftovers() if one.name not in ours]

    def reset(self):
        """Ready for the next test, also after one that failed with its job running."""
        for running in self._started:
            running.process.kill()
            running.process.wait()
        self.until_all_gone()
        files.empty(self.folder, [self.cluster.hostfile])

    def until_all_gone(self):
        self.until_nothing_left()
        wait_until(lambda: not self.containers(), "the containers to go")

    @contextlib.contextmanager
    def registry(self, name, tree, tag):
        """A real registry on that host's loopback, which serves `tree` as `tag`."""
        config = self.cluster.path(name, "/tmp/registry.yml")
        config.write_text(REGISTRY_CONF)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = self.cluster.popen(
            name, ["docker-registry", "serve", "/tmp/registry.yml"], **quiet
        )
        try:
            listening = ["ss", "-Hltn", "src", REGISTRY]
            wait_until(lambda: self.cluster.run(name, listening).stdout, "the registry")
            upload = [sys.executable, Path(__file__).with_name("upload.py")]
            self.cluster.run(name, [*upload, REGISTRY, tag, image.pack(tree)], check=True)
            yield f"{REGISTRY}/{tag}"
        finally:
            server.kill()
            server.wait()

    def add_docker(self, name):
        """The engine has cgroups of its own in version 2, so its containers keep our limits."""
        self._link(name, "/usr/bin/docker")
        self.as_root(name, "mount -t cgroup2 none /sys/fs/cgroup")
        self.as_root(name, 'mkdir -p "/sys/fs/cgroup/$1"', self._cgroup)
        hook = self.cluster.bin(name) / "nvidia-container-runtime-hook"  # looked for at the start
        hook.write_text(NVIDIA_HOOK)
        hook.chmod(0o755)
        flags = ["--data-root=/var/tmp/docker", "--bridge=none", "--iptables=false"]
        flags += ["--ip-forward=false", "--ip-masq=false", f"--cgroup-parent=/{self._cgroup}"]
        flags += [f"--group={self.user or 'root'}", "--oom-score-adjust=0"]
        with self.cluster.path(name, "/run/dockerd.log").open("w") as log:
            self._engines[name] = engine = self.cluster.popen(
                name,
                [*self._engine_prefix, "dockerd", *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

        def answers():
            assert engine.poll() is None, self.cluster.path(name, "/run/dockerd.log").read_text()
            return self.cluster.run(name, ["docker", "version"]).returncode == 0

        wait_until(answers, "Docker's engine")

    def add_podman(self, name):
        self._link(name, "/usr/bin/podman")
        self.as_root(name, "mount -r -t cgroup2 none /sys/fs/cgroup")
        self.as_root(
            name, "mkdir -p /var/lib/containers && mount -t tmpfs none /var/lib/containers"
        )
        etc = self.cluster.path(name, "/etc")
        (etc / "containers/containers.conf").write_text(CONTAINERS_CONF)
        # The default of this version would copy the whole image for each container.
        own = '[storage]\ndriver = "overlay"\n' if self.user else STORAGE_CONF
        folder = f"/home/{self.user}/.config/containers" if self.user else "/etc/containers"
        self.on(
            name, "sh", "-ec", 'mkdir -p "$1"; echo "$2" > "$1/storage.conf"', "sh", folder, own
        )
        for file in ("subuid", "subgid"):
            (etc / file).write_text(f"{self.user or 'root'}:200000:65536\n")

    def add_apptainer(self, name):
        for program in ("apptainer", "mksquashfs", "unsquashfs", "squashfuse_ll"):
            self._link(name, APPTAINER / "bin" / program)

    def close(self):
        super().close()
        for engine in self._engines.values():
            engine.terminate()
        for engine in self._engines.values():
            engine.wait(60)
        for name in list(self._engines)[:1]:
            tidy = f"find /sys/fs/cgroup/{self._cgroup} -depth -type d -exec rmdir {{}} +"
            self.cluster.run(name, ["sh", "-c", tidy])

    def _hide_runtimes(self, name):
        """Whatever this machine has installed, a host's sessions find only what we link."""
        self.cluster.configure_sshd(name, "SetEnv PATH=/usr/local/sbin:/opt/bin:/usr/sbin")
        plain = self.cluster.path(name, "/opt/bin")
        plain.mkdir()
        for entry in os.listdir("/usr/bin"):
            if entry not in ("docker", "podman", "apptainer"):
                (plain / entry).symlink_to(f"/usr/bin/{entry}")

    def _link(self, name, program):
        link = self.cluster.bin(name) / os.path.basename(program)
        link.unlink(missing_ok=True)
        link.symlink_to(program)


def is_installed(runtime):
    programs = {"docker": "dockerd", "podman": "podman", "apptainer": APPTAINER / "bin/apptainer"}
    return shutil.which(programs[runtime], path="/usr/bin:/usr/sbin")
