"""What makes a warm launch run cold. Each case imports torch several times."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from sshlaunch.hook.warm.variables import is_native
from tests.cluster.processes import wait_until
from tests.support import require
from tests.warm.helpers import HEAD, launch, parents


def run(local, *words, text="", **options):
    done = launch(local, *words, local.write("main.py", HEAD + text), **options).finish(0)
    return done.lines, [line for line in done.stderr.splitlines() if line.startswith("warning")]


def cold(reason):
    return [f"warning: local0: runs cold: {reason}"]


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("OMP_NUM_THREADS", "1", "torch.get_num_threads()"),
        ("TMPDIR", "/var/tmp", "__import__('tempfile').gettempdir()"),
    ],
)
def test_a_variable_that_is_read_at_import(local, name, value, shown):
    assert run(local) == (["warm"], [])
    words, text = ["-x", f"{name}={value}"], f"print({shown})"
    reason = f"{name} has changed, and is read at import"
    assert run(local, *words, text=text) == (["warm", value], cold(reason))
    assert run(local, *words, "-x", "OTHER=1", text=text) == (["warm", value], [])
    assert len(parents(local)) == 1


def test_a_preload_runs_once_until_it_changes(local):
    source = "import os\nopen('imports', 'a').write('.')\nprint('loading', os.getenv('SIZE'))\n"
    local.write("lib/heavy.py", source)
    words = ["--preload", "heavy", "-x", f"PYTHONPATH={local.folder}/lib", "-x", "SIZE=1"]
    for _ in range(2):
        assert run(local, *words, text="import heavy") == (["warm", "loading 1"], [])
    assert (local.folder / "imports").read_text() == "."
    local.write("lib/heavy.py", source.replace("loading", "Loading"))
    reason = f"{local.folder}/lib/heavy.py has changed"
    assert run(local, *words, text="import heavy") == (["warm", "Loading 1"], cold(reason))
    lines, said = run(local, *words, text="os.environ['SIZE'] = '2'; import heavy")
    assert (lines, "main.py sets SIZE" in said[0]) == (["cold", "Loading 2"], True)
    local.write("heavy.py", "print('nearer')")
    reason = "heavy has been installed, removed or moved"
    assert run(local, *words, text="import heavy") == (["warm", "nearer"], cold(reason))


@pytest.mark.parametrize(
    ("source", "trouble"),
    [
        ("import torch; torch.cuda._initialized = True", "touches CUDA"),
        ("import torch; torch.ones(1 << 20).add_(1)", "starts torch's threads"),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", "starts a thread"),
        ("import argparse; argparse.ArgumentParser().parse_known_args()", "the command line"),
        ("import os; rank = os.getenv('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("log = open('log', 'a')", "/log open"),
        ("raise OSError('no driver')", "cannot be imported (OSError: no driver)"),
    ],
)
def test_a_preload_that_cannot_be_forked(local, source, trouble):
    local.write("bad.py", source)
    lines, (said,) = run(local, "--preload", "bad")
    assert (lines, trouble in said, parents(local)) == (["cold"], True, [])
    local.write("bad.py", "")
    assert run(local, "--preload", "bad")[0] == ["warm"]


@pytest.mark.parametrize(
    ("above", "shown", "what"),
    [
        (
            "import os, numpy; getattr(os, 'env' + 'iron')['OMP_NUM_THREADS'] = '1'",
            "torch.get_num_threads()",
            "set OMP_NUM_THREADS",
        ),
        ("import sys; sys.path.insert(0, 'lib')", "__import__('tqdm').one", "put another tqdm"),
    ],
)
def test_what_the_scan_misses_is_owned_up_to(local, above, shown, what):
    local.write("lib/tqdm.py", "one = 1")
    script = local.write("main.py", above + HEAD + f"print({shown})")
    assert f"the job has {what}" in launch(local, script).finish().stderr
    assert launch(local, script).finish(0).lines == ["cold", "1"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_parent_that_is_killed_or_frozen(local, number):
    launch(local, "true").finish(0)  # even this has torch imported
    (parent,) = wait_until(lambda: [one for one in parents(local) if one["is_ready"]], "torch")
    assert run(local) == (["warm"], [])
    assert [one["pid"] for one in parents(local)] == [parent["pid"]]
    os.kill(parent["pid"], number)
    assert run(local) == (["warm"], cold("the warm process has ended, or does not answer"))
    assert not os.path.exists(f"/proc/{parent['pid']}")


def test_we_know_each_variable_that_torchs_c_code_reads_at_import(tmp_path):
    compiler = require(shutil.which("cc"), "a C compiler")
    (tmp_path / "spy.c").write_text("""
        #include <dlfcn.h>
        #include <stdio.h>
        char *getenv(const char *name) {
            dprintf(2, "getenv %s\\n", name);
            return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
        }""")
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-o", "spy.so", "spy.c"]
    subprocess.run([compiler, *flags], cwd=tmp_path, check=True)
    argv = [sys.executable, "-c", "import torch._dynamo, torch.distributed.launcher.api"]
    spied = subprocess.run(argv, env={"LD_PRELOAD": f"{tmp_path}/spy.so"}, capture_output=True)
    names = {line.split()[1] for line in spied.stderr.decode().splitlines() if "getenv" in line}
    assert "OMP_NUM_THREADS" in names
    assert {name for name in names if not is_native(name)} == {"PATH", "PYTHONPATH"}
