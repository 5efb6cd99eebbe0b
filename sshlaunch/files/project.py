"""Finds and reads the code and config in a job's folder, on the nodes and on the launcher."""

from __future__ import annotations

import os
import re
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

MOST_FILES = 200  # that are found without git
MOST_TRACKED = 50_000
MOST_BYTES = 1 << 20  # read from each file
CONFIG_ENDINGS = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".cfg", ".ini", ".conf", ".gin")


def read_start(path: str, size: int = MOST_BYTES) -> bytes | None:
    """Return the part of a file that we look at, or None if the file cannot be read."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    except (OSError, ValueError):
        pass
    return None


def words_in(content: bytes, names: Iterable[str]) -> set[str]:
    """Return the names that occur as whole words."""
    likely = [name.encode() for name in names if name.encode() in content]
    return {one.decode() for one in likely if re.search(rb"%s\b(?<!\w%s)" % (one, one), content)}


def checksum(path: str) -> int | None:
    content = read_start(path)
    if content is None:
        return None
    return zlib.crc32(content, os.path.getsize(path) if len(content) == MOST_BYTES else 0)


def stamp_of(folder: str, names: Iterable[str]) -> str:
    """Return a value that is equal where these are the very same files, without reading them."""
    import hashlib

    stamp = hashlib.sha256()
    for name in names:
        try:
            info = os.stat(os.path.join(folder, name))
            stamp.update(b"%d %d %d," % (info.st_ino, info.st_size, info.st_ctime_ns))
        except OSError:
            stamp.update(b",")
    return stamp.hexdigest()


def repository_of(folder: str) -> str | None:
    """Return the top of the git repository that holds the folder."""
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def ask_git(folder: str, *words: str) -> str:
    """Return what git prints. Raise OSError with its reason if it fails."""
    import subprocess

    # Inside a git hook, these variables would name another repository.
    foreign = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    env = {name: value for name, value in os.environ.items() if name not in foreign}
    argv = ["git", "-c", "core.fsmonitor=", *words]
    done = subprocess.run(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise OSError(0, done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return os.fsdecode(done.stdout)


def tracked_files(folder: str) -> list[str] | None:
    """List what git tracks in the folder's repository, relative to the folder.

    None if there is no repository, or if git cannot read it. A repository that is the home holds
    settings, which may well differ between machines.
    """
    if repository_of(os.path.realpath(folder)) in (None, os.path.realpath(os.path.expanduser("~"))):
        return None
    try:
        names = ask_git(folder, "ls-files", "-z", "--recurse-submodules", ":/").split("\0")[:-1]
    except OSError:
        return None
    return sorted(set(names), key=lambda name: (name.startswith("../"), name))[:MOST_TRACKED]


def used_files(
    scripts: dict[str, bytes], commands: list[list[str]], workdir: str, folder: str
) -> dict[str, bytes]:
    """Return the scripts, the modules that they import and their config files, with the contents.

    `scripts` maps each script's path to its bytes, and `commands` lists what the scripts run. The
    command runs in `workdir`. Only files inside `folder` count, with paths relative to it.
    """
    roots = [workdir, *(os.path.dirname(path) for path in scripts if path.endswith(".py"))]
    roots = list(dict.fromkeys(roots))
    paths = [*scripts, *(os.path.join(workdir, name) for name in _settings(commands))]
    paths += [path for root in roots if scripts for path in _usual_configs(root)]
    seen, found = set(), {}
    for path in map(os.path.normpath, paths):  # the list grows during the loop
        if path in seen or not path.startswith(folder.rstrip("/") + "/"):
            continue
        seen.add(path)
        content = scripts.get(path) or read_start(path)
        if content is not None:
            found[os.path.relpath(path, folder)] = content
            if len(found) >= MOST_FILES:
                break
            if path.endswith(".py"):
                paths += _imported_files(path, content, roots)
    return found


def _usual_configs(root: str) -> list[str]:
    """List config.yaml, what is in conf/, and the like, which a script may open by itself."""
    found = []
    for name in sorted(os.listdir(root)) if os.access(root, os.R_OK) else ():
        if re.fullmatch(r"(conf|configs?|cfgs?)(\.\w+)?", name):
            found.append(os.path.join(root, name))
            for top, folders, files in os.walk(found[-1]):
                folders[:] = sorted(folders) if len(found) < MOST_FILES else []
                found += [os.path.join(top, one) for one in sorted(files)]
    return [path for path in found if path.endswith(CONFIG_ENDINGS)][: MOST_FILES // 2]


def _settings(commands: list[list[str]]) -> Iterator[str]:
    """Yield the config files that the commands name.

    A JSON file may well be an output, so it counts only if its flag or name marks it as a config.
    """
    for words in commands:
        for before, word in zip(words, words[1:]):
            is_config = "config" in before + word or "deepspeed" in before + word
            if word.endswith((".yaml", ".yml", ".toml")) or (is_config and word.endswith(".json")):
                yield word.rpartition("=")[2]


def _imported_files(path: str, content: bytes, roots: list[str]) -> Iterator[str]:
    """Yield the paths where the imported modules would be, if they are the user's own."""
    for module in _imports(content):
        dots = len(module) - len(module.lstrip("."))
        for location in [os.path.join(path, *[".."] * dots)] if dots else roots:
            for part in module[dots:].split("."):
                location = os.path.normpath(os.path.join(location, part))
                yield location + ".py"
                if not os.path.isdir(location):
                    break
                yield location + "/__init__.py"


def _imports(content: bytes) -> Iterator[str]:
    for line in os.fsdecode(content).splitlines():
        if "import " in line:
            head, _, names = line.partition("#")[0].partition("import ")
            words = head.split()
            if not words or (len(words) == 2 and words[0] == "from"):
                package = "".join(words[1:])
                package += "." * bool(package.strip("."))
                yield package
                for name in names.strip("( ").split(","):
                    yield package + "".join(name.split()[:1])
