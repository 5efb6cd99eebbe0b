"""The table of patches fits the real packages, and a row that does not fit costs only itself."""

import os
import shutil
import subprocess

import pytest

from sshlaunch.hook.install import PATCHED
from sshlaunch.hook.patches import TABLE
from tests.harness.launcher import cold_only, require
from tests.harness.patches import assert_rows_apply

# With WARM_PYTHON, another build of torch is tested too.
PYTHONS = [[], *(["--python", path] for path in filter(None, [os.environ.get("WARM_PYTHON")]))]


@pytest.mark.parametrize("python", PYTHONS)
def test_every_row_applies(local, python):
    assert {row[0].partition(".")[0] for row in TABLE} == set(PATCHED)
    assert_rows_apply(local, ["torch", "cmd"], *python)


@cold_only
def test_a_missing_name_is_reported_and_the_other_rows_apply(local):
    local.write("torch/__init__.py", "")
    local.write("torch/distributed/distributed_c10d.py", "def init_process_group(): pass")
    text = "from torch.distributed.distributed_c10d import *; print(init_process_group.__wrapped__)"
    job = local.run("--per-rank", local.write("job.py", text))
    assert "cannot patch torch.distributed.distributed_c10d.barrier" in job.stderr, job


@pytest.mark.parametrize("delay", ["0", "0.05"])
def test_the_hooks_thread_ends_before_the_interpreter(local, delay):
    """A thread that is ended by the shutdown aborts a process that has no libgcc_s."""
    compiler = require(shutil.which("cc"), "a C compiler")
    local.write("abort.c", "#include <stdlib.h>\nvoid pthread_exit(void *value) { abort(); }")
    flags = ["-shared", "-fPIC", "-o", "abort.so", "abort.c"]
    subprocess.run([compiler, *flags], cwd=local.folder, check=True)
    text = f"""
    import os, time
    class Late:
        def __del__(self, sleep=time.sleep, tasks=os.listdir, write=os.write):
            sleep(0.02)
            write(1, b"%d\\n" % len(tasks("/proc/self/task")))
    late = Late()
    time.sleep({delay})
    """
    words = ["--per-rank", "-x", f"LD_PRELOAD={local.folder}/abort.so"]
    assert local.run(*words, local.write("job.py", text)).lines == ["1", "1"]


def test_an_interrupted_python_still_dies_of_sigint(local):
    text = "python -c 'raise KeyboardInterrupt' 2>/dev/null; echo $?"
    assert local.run("-c", text).lines == ["130"] * 2
