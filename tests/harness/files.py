"""Projects to sync, and trees of files to compare."""

import os
import re

MIB = 1 << 20


def tree(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def small_disk(lab, size, host="node1"):
    lab.cluster.path(host, ".local").mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", f"{lab.cluster.home}/.local"]
    lab.cluster.run(host, mount, check=True)


class Project:
    """A folder that only the head has."""

    def __init__(self, lab):
        self.lab = lab
        self.folder = lab.cluster.path("head", "/tmp/proj")
        self.folder.mkdir()

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def run(self, text, *words, **options):
        return self.lab.run("--sync", *words, "-c", text, cwd="/tmp/proj", **options)

    def copy_on(self, name, job):
        return self.lab.cluster.path(name, re.search(r"outputs stay in (\S+)", job.stderr)[1])


def cut_anywhere(rng, data):
    cuts = sorted(rng.randrange(len(data) + 1) for _ in range(rng.randrange(30)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
