"""What each host has in /etc and in its homes. `root` is the host's / as seen from the test."""

import os
import shutil
import uuid

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

SSHD_CONFIG = f"""\
HostKey /etc/ssh/ssh_host_ed25519_key
PidFile /run/sshd.pid
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
AcceptEnv LANG LC_*
SetEnv PATH={PATH}
Subsystem sftp internal-sftp
"""

# Debian's, so that the tests do not depend on this machine's.
SSH_CONFIG = """\
Host *
    SendEnv LANG LC_*
    HashKnownHosts yes
    GSSAPIAuthentication yes
"""


class KeyPair:
    """Made in this process: 200 runs of ssh-keygen would be slow."""

    def __init__(self):
        key = Ed25519PrivateKey.generate()
        self.private = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        ).decode()
        self.public = (
            key.public_key()
            .public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
            .decode()
        )


def write(path, text, mode=0o644, owner=0):
    path.unlink(missing_ok=True)  # it may be a link that leads out of the host
    path.write_text(text)
    path.chmod(mode)
    os.chown(path, owner, owner)


def edit_account(path, user, field, value):
    rows = [line.split(":") for line in path.read_text().splitlines()]
    for row in rows:
        if row[0] == user:
            row[field] = value
    path.write_text("".join(":".join(row) + "\n" for row in rows))


def fill_etc(root, name, addresses, host_key, home):
    etc = root / "etc"
    own = {**addresses, name: "127.0.1.1"}
    lines = "".join(f"{address} {host}\n" for host, address in own.items())
    write(etc / "hosts", f"127.0.0.1 localhost\n{lines}")
    write(etc / "hostname", f"{name}\n")
    write(etc / "machine-id", f"{uuid.uuid4().hex}\n")
    write(etc / "resolv.conf", "nameserver 127.0.0.1\n")
    write(etc / "environment", "")
    write(etc / "shadow", "root:*:19000:0:99999:7:::\n", 0o600)
    edit_account(etc / "passwd", "root", 5, str(home))
    edit_account(etc / "passwd", "root", 6, "/bin/bash")
    write(etc / "ssh/ssh_config", SSH_CONFIG)
    write(etc / "ssh/sshd_config", SSHD_CONFIG)
    write(etc / "ssh/ssh_host_ed25519_key", host_key.private, 0o600)
    write(etc / "ssh/ssh_host_ed25519_key.pub", host_key.public + "\n")


def add_account(root, user, uid):
    records = {
        "passwd": f"{user}:x:{uid}:{uid}::/home/{user}:/bin/bash",
        "group": f"{user}:x:{uid}:",
        "shadow": f"{user}:*:19000:0:99999:7:::",
    }
    for file, record in records.items():
        path = root / "etc" / file
        others = [line for line in path.read_text().splitlines() if line.split(":")[0] != user]
        path.write_text("\n".join([*others, record, ""]))


def fill_home(home, uid, key, known_hosts):
    for folder, mode in ((home, 0o755), (home / ".ssh", 0o700)):
        folder.mkdir(exist_ok=True)
        folder.chmod(mode)
        os.chown(folder, uid, uid)
    write(home / ".ssh/id_ed25519", key.private, 0o600, uid)
    write(home / ".ssh/id_ed25519.pub", key.public + "\n", 0o644, uid)
    write(home / ".ssh/authorized_keys", key.public + "\n", 0o600, uid)
    write(home / ".ssh/known_hosts", known_hosts, 0o644, uid)


def new_boot_id(root):
    (root / "run/boot_id").write_text(f"{uuid.uuid4()}\n")


def empty(folder, spare):
    """Remove what `folder` holds, except the paths in `spare` and the way to them."""
    for entry in folder.iterdir():
        if any(path.is_relative_to(entry) for path in spare):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
