"""What makes a warm launch run cold. Each case imports torch several times."""

import os
import signal
import time

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.warm import HEAD, launch, parents

pytestmark = pytest.mark.slow


def run(local, *words, text="", **options):
    done = launch(local, *words, local.write("main.py", HEAD + text), **options).finish(0)
    assert "warning" not in done.stderr, done
    return done.lines, [line for line in done.stderr.splitlines() if "runs cold" in line]


def cold(reason):
    return [f"sshlaunch: local0: runs cold: {reason}"]


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("OMP_NUM_THREADS", "1", "torch.get_num_threads()"),
        ("TMPDIR", "/var/tmp", "__import__('tempfile').gettempdir()"),
        ("NO_LIST_HAS_THIS", "1", "os.environ['NO_LIST_HAS_THIS']"),
    ],
)
def test_a_launch_with_another_variable(local, name, value, shown):
    assert run(local) == (["warm"], [])
    words, text = ["-x", f"{name}={value}"], f"print({shown})"
    reason = f"{name} has changed"
    assert run(local, *words, text=text) == (["warm", value], cold(reason))
    assert run(local, *words, "-x", "CUDA_VISIBLE_DEVICES=", text=text) == (["warm", value], [])
    assert len(parents(local)) == 1


def test_a_preload_runs_once_until_it_changes(local):
    source = "import os\nos.system('printf . >>imports')\nprint('loading', os.getenv('SIZE'))\n"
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
        ("log = open('log', 'a')", "leaves a file open"),
        ("raise OSError('no driver')", "fails (OSError: no driver)"),
        ("import os; settings = dict(os.environ)", "copies the variables"),
        ("import numpy; rng = numpy.random.default_rng()", "draws random numbers"),
        ("import numpy; rng = numpy.random.default_rng(hash(object()))", "makes a random gen"),
        ("import torch; rng = torch.Generator(); rng.seed()", "makes a random generator"),
        ("import random; seed = random.Random().random()", "makes a random generator"),
        ("import random; seed = random.random()", "uses a shared random generator"),
        ("import numpy; numpy.random.seed(1)", "uses a shared random generator"),
        ("import uuid; run_name = uuid.uuid4()", "draws random numbers"),
        ("import time; run_name = time.time()", "reads the clock"),
        ("import datetime; run_name = datetime.datetime.now()", "reads the clock"),
        ("import torch; torch.set_float32_matmul_precision('medium')", "a default of torch"),
        ("import logging; logging.basicConfig()", "configures logging"),
        ("import signal; signal.signal(signal.SIGTERM, print)", "sets a signal handler"),
        ("import os; os.environ['PYTORCH_JIT'] = '0'; import torch", "has set PYTORCH_JIT"),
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
        ("import settings; settings.apply()", "torch.get_num_threads()", "set OMP_NUM_THREADS"),
        ("import sys; sys.path.insert(0, 'lib')", "__import__('tqdm').one", "chosen another tqdm"),
    ],
)
def test_a_setting_that_is_found_late_starts_the_program_again(local, above, shown, what):
    local.write("lib/tqdm.py", "one = 1")
    local.write("settings.py", "import os\ndef apply(): os.environ.update(OMP_NUM_THREADS='1')")
    script = local.write("main.py", f"print('top'); {above}{HEAD}print({shown})")
    # Without a journal, ext4 counts a new time of access as a write, and then the job would fail.
    for path in (local.folder, *local.folder.rglob("*")):
        os.utime(path, (time.time() + 3600, time.time()))
    first = launch(local, script).finish(0)
    assert (first.lines.count("top"), first.lines[-1], what in first.stderr) == (2, "1", True)
    assert launch(local, script).finish(0).lines == ["top", "cold", "1"]


@pytest.mark.parametrize(
    "deed",
    [
        "with open('rows', 'a') as rows: rows.write('one'); rows.flush(); os.fsync(rows)",
        "torch.distributed.init_process_group('gloo')",
        "import subprocess; subprocess.Popen(['sleep', '600'])",
    ],
)
def test_a_program_that_cannot_start_again_fails_the_job(local, deed):
    late = "try: os.environ.update(TORCHDYNAMO_VERBOSE='1'); import torch._dynamo\nexcept: pass"
    local.write("main.py", f"{HEAD}{deed}\n{late}\nprint('went on')")
    job = launch(local, "--per-rank", "-c", "python main.py || true").finish(1)
    assert "error: the job has set TORCHDYNAMO_VERBOSE before the import of" in job.stderr, job
    assert job.lines == ["warm"]


def test_a_variable_that_a_preload_reads_through_c(local):
    source = "import ctypes; getenv = ctypes.CDLL(None).getenv; is_set = bool(getenv(b'KERNELS'))"
    local.write("native.py", source)
    words, shown = ["--preload", "native"], "import native; print(native.is_set)"
    assert run(local, *words, text=shown) == (["warm", "False"], [])
    assert run(local, *words, text=f"os.environ.update(OTHER='1'); {shown}")[1] == []
    assert run(local, *words, text=f"os.environ.update(KERNELS='1'); {shown}")[0][-1] == "True"
    assert run(local, *words, "-x", "KERNELS=1", text=shown)[0] == ["warm", "True"]


@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        ("os.environ.update(SIZE='8')", "8 torch.float32"),
        ("torch.set_default_dtype(torch.float64)", "4 torch.float64"),
    ],
)
def test_a_setting_between_a_package_and_its_preloaded_module(local, setting, shown):
    local.write("pkg/__init__.py", "")
    local.write("pkg/model.py", "import os, torch; x = torch.ones(int(os.getenv('SIZE', 4)))")
    words, text = (
        ["--preload", "pkg.model"],
        "from pkg import model; print(len(model.x), model.x.dtype)",
    )
    assert run(local, *words, text=f"import pkg; {text}") == (["warm", "4 torch.float32"], [])
    assert run(local, *words, text=f"import pkg; {setting}; {text}")[0][-1] == shown


def test_a_file_that_a_preload_reads(local):
    local.write("settings.py", "with open('rate') as file: rate = file.read()")
    for rate in ("0.1", "0.2"):
        local.write("rate", rate)
        text = "import settings; print(settings.rate)"
        assert run(local, "--preload", "settings", text=text)[0] == ["warm", rate]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_parent_that_is_killed_or_frozen(local, number):
    launch(local, "true").finish(0)  # even this has torch imported
    (parent,) = wait_until(lambda: [one for one in parents(local) if one["is_ready"]], "torch")
    assert run(local) == (["warm"], [])
    assert [one["pid"] for one in parents(local)] == [parent["pid"]]
    os.kill(parent["pid"], number)
    assert run(local) == (["warm"], cold("the warm process has ended, or does not answer"))
    assert not os.path.exists(f"/proc/{parent['pid']}")


def test_a_generator_that_an_installed_preload_seeds_later_keeps_its_seed(local):
    local.write("site-packages/seeded.py", "import random\nrng = random.Random()\nrng.seed(0)\n")
    words = ["--preload", "seeded", "-x", f"PYTHONPATH={local.folder}/site-packages"]
    text = "import random, seeded; print(seeded.rng.random() == random.Random(0).random())"
    assert run(local, *words, text=text) == (["warm", "True"], [])
