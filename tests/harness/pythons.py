"""Other Pythons for the nodes: old ones, hidden ones, and ones with fake packages."""

import glob
import os
import re
import shutil
import subprocess
import sys
import sysconfig

from tests.harness.launcher import ROOT, require


def python_with(launcher, torchrun=None):
    """An interpreter that has no torch, or a torch that is only this torchrun."""
    python = launcher.folder / "env/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(os.path.realpath(sys.executable))
    launcher.write("env/pyvenv.cfg", f"home = {python.resolve().parent}\n")
    if torchrun:
        torch = "env/lib/python{}.{}/site-packages/torch".format(*sys.version_info)
        launcher.write(f"{torch}/__init__.py", "")
        launcher.write(f"{torch}/distributed/run.py", torchrun)
    return python


def old_python():
    found = glob.glob(os.path.expanduser("~/.pyenv/versions/3.8.*/bin/python3.8"))
    path = os.environ.get("PYTHON38") or (found and found[0]) or shutil.which("python3.8")
    return require(path, "Python 3.8; set PYTHON38")


def hide_system_python(lab, name):
    real = os.path.realpath("/usr/bin/python3")
    if os.path.exists(real):
        lab.cluster.run(name, ["mount", "--bind", "/dev/null", real], check=True)


def run(*words, cwd=None):
    return subprocess.run(words, cwd=cwd, check=True, capture_output=True, text=True)


def assert_install_runs_the_main_job(local, form):
    source = local.folder / "source"
    shutil.copytree(ROOT / "sshlaunch", source / "sshlaunch", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if form == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (package,) = source.glob("dist/*.whl")
    else:
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "commit",
            "-m",
            "all",
            cwd=source,
        )
        package = f"git+file://{source}"
    # The new environment borrows this one's libraries, but not its sshlaunch.
    venv = local.folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, package, cwd=local.folder)
    shutil.rmtree(source)
    assert str(site) in run(python, "-c", "import sshlaunch; print(sshlaunch)", cwd=venv).stdout
    shutil.copy(ROOT / "examples/ddp_train.py", local.folder)
    job = local.run("ddp_train.py", "--steps", "50", program=[str(venv / "bin/sshlaunch")])
    assert len(set(re.findall(r"of 2 done, weights sum to (\S+)", job.stdout))) == 1
