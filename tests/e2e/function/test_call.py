"""`sshlaunch.call`, from scripts and modules. Most calls have `per_rank`, which needs no torch."""

import asyncio
import signal
import sys
import textwrap

import pytest

import sshlaunch
from tests.harness.cluster.processes import wait_until
from tests.harness.files import Project
from tests.harness.pythons import old_python

HEAD = """
import os, sys, time, sshlaunch
def call(function, *arguments, **options):
    where = {"hostfile": sys.argv[2]} if sys.argv[1] == "-H" else {"local": 2}
    return sshlaunch.call(function, *arguments, **{**where, "per_rank": True, **options})
def failure(function, *arguments, **options):
    try:
        call(function, *arguments, **options)
    except sshlaunch.LaunchError as error:
        return error
def rank():
    return int(os.environ["RANK"])
"""


def start(launcher, text, **options):
    launcher.write("caller.py", HEAD + textwrap.dedent(text))
    words = [launcher.folder / "caller.py", *launcher.hosts]
    return launcher.start(*words, program=[sys.executable], **options)


def files_on_nodes(lab):
    roots = (lab.cluster.path(name, "/var/tmp") for name in lab.cluster.names)
    return [one for root in roots for one in root.rglob("function*")]


def test_a_function_of_the_project_trains_under_torchrun_with_no_shared_disk(lab):
    files = {
        "exp/model.py": """
            import torch, torch.distributed as dist
            def train(config):
                dist.init_process_group("gloo")
                weights = torch.full((1000,), float(dist.get_rank() + 1), requires_grad=True)
                total = weights.detach().clone()
                dist.all_reduce(total)
                print("reduced on", dist.get_rank())
                dist.destroy_process_group()
                return (weights * config.scale).sum(), total[:2], config
        """,
        "exp/run.py": """
            import dataclasses, sys, sshlaunch, model
            @dataclasses.dataclass
            class Config:
                scale: int
                def scaled(self):
                    return self.scale * FACTOR
            FACTOR = 1
            results = sshlaunch.call(model.train, Config(2), hostfile=sys.argv[1], sync=True)
            FACTOR = 10
            for loss, total, config in results:
                print(loss, total, total.untyped_storage().nbytes(), config == Config(2))
            print(Config(2).scaled())
        """,
    }
    Project(lab).write({name: textwrap.dedent(text) for name, text in files.items()})
    job = lab.call("exp/run.py", lab.cluster.hostfile, program=[sys.executable], cwd="/tmp/proj")
    assert sorted(job.lines) == ["reduced on 0", "reduced on 1"]
    assert job.stdout.splitlines()[2:] == [
        "tensor(2000.) tensor([3., 3.]) 8 True",
        "tensor(4000.) tensor([3., 3.]) 8 True",
        "20",
    ]
    own = [line for line in job.stderr.splitlines() if not line.startswith("[")]
    assert len(own) <= 4 and all(line.startswith("sshlaunch: ") for line in own), job
    lab.assert_nothing_left()
    assert files_on_nodes(lab) == []


def test_values_come_in_rank_order_and_arguments_are_not_stored(local):
    text = """
        import pickle
        class Net:
            pass
        def work(secret, data):
            pickle.dumps(Net())  # as torch.save would
            return rank(), os.environ["SCALE"], data[::-1]
        data = os.urandom(3 << 20)
        values = call(work, "open" + "sesame", data, nproc_per_node=2)
        assert values == [(number, "5", data[::-1]) for number in range(4)]
    """
    project = local.folder / "empty"  # no file there mentions the variable
    project.mkdir()
    start(local, text, env={"SCALE": "5"}, cwd=project).finish(0)
    stored = [one for one in (local.folder / ".state").rglob("*") if one.is_file()]
    assert stored and not any(b"opensesame" in one.read_bytes() for one in stored)
    (job,) = local.jobs().values()
    assert job["command"] == ["sshlaunch.call", "work"]
    assert "call it again in Python" in local.call("rerun", job["id"], status=2).stderr


def test_the_function_has_the_paths_arguments_and_children_of_a_script(lab):
    script = """
        import multiprocessing, pathlib, sys, sshlaunch
        HERE = pathlib.Path(__file__).parent
        def square(number):
            return number * int((HERE / "factor").read_text())
        def work(out):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                (value,) = pool.map(square, [int(sys.argv[2])])
            pathlib.Path(out, "ckpt").mkdir(parents=True)
            pathlib.Path(out, "ckpt/last").write_text(str(value))
            return pathlib.Path(__file__).read_text() != "", out.endswith("/out/")
        options = dict(hostfile=sys.argv[1], sync=True, per_rank=True, name="a", independent=True)
        assert sshlaunch.call(work, f"{HERE}/out/", **options) == [(True, True)] * 2
        sshlaunch.find_blocking("a").pull(to="/tmp/pulled")
    """
    Project(lab).write({"exp/run.py": textwrap.dedent(script), "exp/factor": "7"})
    lab.call("exp/run.py", lab.cluster.hostfile, 6, program=[sys.executable], cwd="/tmp/proj")
    assert lab.cluster.path("head", "/tmp/pulled/exp/out/ckpt/last").read_text() == "42"


def test_an_os_error_with_its_own_constructor_comes_back(local):
    text = """
        class Missing(OSError):
            def __init__(self, path):
                super().__init__(2, "no shard", path)
        def work():
            raise Missing("a.pt")
        cause = failure(work).__cause__
        assert type(cause) is Missing and str(cause) == "[Errno 2] no shard: 'a.pt'", cause
    """
    start(local, text).finish(0)


def test_the_culprit_is_raised_with_its_own_exception(local):
    text = """
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"loss {loss} at step {step}")
                self.step = step
        def train():
            import torch.distributed as dist
            dist.init_process_group("gloo")
            try:
                if rank() == 1:
                    raise Diverged(7, "nan")
                dist.barrier()
            finally:
                dist.destroy_process_group()
                time.sleep(600 * rank())  # so that the victim is the first to fail
        error = failure(train, per_rank=False, rank_order="hostfile")
        assert isinstance(error, sshlaunch.RankError), error
        assert (error.rank, error.host, error.exit_code) == (1, "local1", 1)
        assert isinstance(error.__cause__, Diverged) and error.__cause__.step == 7
        assert 'raise Diverged(7, "nan")' in error.traceback and error.traceback in f"{error}\\n"
        assert "sshlaunch_rank" not in error.traceback
    """
    job = start(local, text).finish(0)
    assert "Traceback" not in job.stderr, job


FAILURES = {
    "a lock": ("__import__('threading').Lock()", "cannot be sent back: cannot pickle"),
    "too large": ("bytes(2**30 + 1)", "over the limit of 1 GiB"),
    "an exit": ("sys.exit(0)", "exited before the function had returned"),
    "a signal": ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_rank_with_no_result_fails_the_job(local, case):
    expression, words = FAILURES[case]
    text = f"""
        error = failure(lambda: rank() and {expression})
        assert error.rank == 1 and {words!r} in error.message, error
    """
    start(local, text).finish(0)
    assert [job["state"] for job in local.jobs().values()] == ["failed"]


def test_a_restart_calls_the_function_again(local):
    text = """
        def work():
            return 6 // int(os.environ["SSHLAUNCH_RESTART_COUNT"])
        assert call(work, max_restarts=1) == [6, 6]
    """
    start(local, text).finish(0)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([None], {}, "needs a function"),
        ([print, sys._getframe()], {}, "cannot pickle 'frame'"),
        ([print, bytes(2**30 + 1)], {}, "over the limit of 1 GiB"),
        ([print], {"detach": True}, "takes no detach"),
        ([print], {"shell": "true"}, "takes no shell"),
        ([print], {"lr": 0.1}, "(?s)unknown option 'lr'.*functools.partial"),
        ([asyncio.sleep], {}, "cannot run an async function"),
    ],
    ids=["none", "frame", "large", "detach", "shell", "keyword", "async"],
)
def test_bad_input_is_refused_before_any_host_is_contacted(arguments, options, words):
    with pytest.raises(sshlaunch.LaunchError, match=words) as caught:
        sshlaunch.call(*arguments, hosts="localhost", ssh_port=1, **options)
    assert caught.value.exit_code == 2


def test_another_version_of_python_is_refused_with_the_way_out(local):
    text = f"""
        error = failure(print, python={old_python()!r})
        assert error.exit_code == 125 and "is Python 3.8" in str(error), error
        assert "python=PATH" in str(error)
    """
    start(local, text).finish(0)


def test_a_module_that_differs_on_a_node_is_refused(lab):
    for name in ("head", *lab.cluster.names):
        lab.cluster.path(name, "/tmp/proj").mkdir()
        lab.cluster.path(name, "/tmp/proj/model.py").write_text(f"SIZE = {name == 'head'}")
    text = """
        sys.path.insert(0, "")
        def work():
            import model
            return model.SIZE
        assert "has another version of model.py" in failure(work).message
        assert "send it with sync=True" in failure(work, workdir="/tmp").hint
        assert call(work, sync=True) == [True, True]
    """
    start(lab, text, cwd="/tmp/proj").finish(0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_a_program_that_ends_in_the_middle_leaves_nothing(lab, number):
    text = """
        def work():
            print("working")
            try:
                time.sleep(600 * rank())
            finally:
                print("cleaned up")
        call(work)
    """
    caller = start(lab, text).until("working", 2)
    assert files_on_nodes(lab)
    caller.send(number).process.wait(60)
    if number == signal.SIGINT:
        assert caller.stdout.count("cleaned up") == 2, caller
        assert caller.stderr.endswith("\nKeyboardInterrupt\n"), caller
        lab.assert_nothing_left()
    wait_until(lambda: not files_on_nodes(lab), "the nodes to end the job")
    lab.until_nothing_left()
