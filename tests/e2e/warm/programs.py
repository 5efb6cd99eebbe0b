"""Small programs that must print the same, and end the same way, warm and cold.

Each is shell text that runs Python, with the files that it needs. `PROBE` is the import of
torch, and notes in the file `forks` whether the process was forked.
"""

import difflib
import re
import shlex
import textwrap
from typing import NamedTuple

PROBE = (
    "import torch; import os as _os; "
    "_os.system('cat /proc/%s/comm >>$FORKS' % open('/proc/self/stat').read().split()[3])"
)


class Program(NamedTuple):
    text: str
    command: str = "python main.py"
    files: dict = {}  # noqa: RUF012
    is_warm: bool = True


PROGRAMS = {
    "identity": Program(
        r"""
        import os, resource, signal, sys, threading
        print("torch" in sys.modules, "numpy" in sys.modules)
        PROBE
        print(sys.argv, sys.orig_argv[1:], sys.path[0], sys.path[1:], sys.executable, sys.flags)
        print(__name__, __file__, __spec__, __package__, type(__loader__), sorted(globals()))
        print(os.getcwd(), os.umask(0), os.nice(0), os.sched_getaffinity(0))
        print([resource.getrlimit(number) for number in range(16)])
        print([signal.getsignal(number) for number in (1, 2, 10, 13, 15, 17)])
        print(torch.get_num_threads(), torch.get_num_interop_threads(), threading.active_count())
        print(sys.getprofile(), torch.manual_seed.__module__, "torch._dynamo" in sys.modules)
        print(sorted(item for item in os.environ.items() if "SSHLAUNCH" not in item[0]))
        print(open("/proc/self/comm").read())
        print(open(f"/proc/{os.getppid()}/comm").read(), os.read(7, 9), sys.stdin.read())
        print([(it.name, it.mode, it.encoding, it.seekable()) for it in (sys.stdin, sys.stdout)])
        print(sorted(int(fd) for fd in os.listdir("/proc/self/fd") if int(fd) < 500))
        print(torch._dynamo.config.debug_dir_root, os.environ["TORCHINDUCTOR_CACHE_DIR"])
        """,
        "(umask 027; ulimit -n 900; trap '' USR1; "
        "echo typed | FOO=$'a\\xffb' nice -n 3 python main.py 'a b' '' -x 7<main.py)",
    ),
    "exit": Program(
        r"""
        import atexit, ctypes, gzip, sys, tempfile, threading, time
        PROBE
        class Farewell:
            def __del__(self):
                print("collected")
        farewell = Farewell()
        unclosed = open("unclosed", "w"); unclosed.write("left open\n")
        torch.kept = open("kept", "w"); torch.kept.write("held by torch\n")
        packed = gzip.open("packed.gz", "wt"); packed.write("compressed\n"); packed.flush()
        libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C\n", ctypes.c_void_p(libc.fopen(b"by_c", b"w")))
        temporary = tempfile.NamedTemporaryFile(dir=".", prefix="temporary")
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        sys.exit(7)
        """,
        "python main.py; echo $?; cat unclosed kept by_c; zcat packed.gz; ls",
    ),
    "traceback": Program(
        """
        import warnings
        PROBE
        warnings.warn("careful")
        def fail():
            torch.ones(2) @ torch.ones(3)
        fail()
        """
    ),
    "variables set above the import": Program(
        """
        import os
        print("once")
        os.environ["OMP_NUM_THREADS"] = "1"
        PROBE
        print(torch.get_num_threads())
        """,
        is_warm=False,
    ),
    "harmless variables": Program(
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        PROBE
        os.environ["PYTHONHASHSEED"] = str(3)
        os.environ.setdefault("WANDB_MODE", "offline")
        torch.optim.SGD([torch.ones(1)])
        print(os.environ["WANDB_MODE"])
        """
    ),
    "a module sets a variable": Program(
        "import settings\nPROBE\nimport logging; print(logging.getLogger('torch._dynamo').level)",
        files={"settings.py": "import os; print('once'); os.environ['TORCH_LOGS'] = '+dynamo'"},
        is_warm=False,
    ),
    "a variable for dynamo, set after torch": Program(
        """
        import os
        PROBE
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch._dynamo
        print(torch._dynamo.config.verbose)
        """,
        is_warm=False,
    ),
    "a variable that only C code knows of": Program(
        """
        import os
        os.putenv("OMP_NUM_THREADS", "1")
        PROBE
        print(torch.get_num_threads())
        """,
        is_warm=None,
    ),
    "a variable for dynamo, set after a seed and a part of its imports": Program(
        """
        import os, torch, sympy
        torch.manual_seed(0)
        os.environ.update(TORCHDYNAMO_VERBOSE="1")
        print(torch._dynamo.config.verbose)
        PROBE
        """,
        is_warm=None,
    ),
    "a variable for triton": Program(
        """
        import importlib.util, os, torch
        os.environ.update(TRITON_DEBUG="1")
        torch.optim.SGD([torch.ones(1)])
        print(importlib.util.find_spec("triton") and __import__("triton").knobs.runtime.debug)
        PROBE
        """,
        is_warm=None,
    ),
    "logging set up above the import": Program(
        """
        import logging.config, numpy
        logging.config.dictConfig({"version": 1})
        PROBE
        print(logging.getLogger("torch.distributed.distributed_c10d").disabled)
        """
    ),
    "warnings set up above the import": Program(
        """
        import warnings
        warnings.simplefilter("ignore", FutureWarning)
        PROBE
        torch.optim.SGD([torch.ones(1)])
        print(warnings.filters)
        """
    ),
    "a signal to its group": Program(
        """
        import subprocess
        PROBE
        subprocess.Popen(["sleep", "600"])
        open("ready", "w").close()
        __import__("time").sleep(600)
        """,
        "(setsid python main.py & until [ -e ready ]; do sleep 0.05; done; kill -- -$!) | cat",
    ),
    "a module": Program(
        "PROBE\nimport sys; print(sys.argv, sys.path[0], __spec__.name, __package__); 1 / 0",
        "mkdir tool; mv main.py tool/__main__.py; python -m tool a",
    ),
    "text": Program(
        "PROBE\nimport sys; print(sys.argv, sys.path[0], sorted(globals()), __loader__); 1 / 0",
        'python -c "$(cat main.py)" a',
    ),
    "a link to a script": Program(
        "PROBE\nimport sys, sibling; print(sys.path[0], __file__)",
        "mv main.py real; ln -s real/main.py; python ./main.py",
        {"real/sibling.py": "print('sibling')"},
    ),
    "a message as the status": Program("PROBE\nraise SystemExit('gave up')"),
    "killed": Program(
        "PROBE\nimport os; os.kill(os.getpid(), 15)", "(python main.py; exit $?) 2>/dev/null"
    ),
    "interrupted": Program("PROBE\nraise KeyboardInterrupt"),
    "a hard exit": Program("PROBE\nimport os; os._exit(3)"),
    "a syntax error": Program("PROBE\ndef", is_warm=None),
    "a signal from the shell": Program(
        """
        import signal, sys, time
        PROBE
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 9))
        open("ready", "w").close()
        time.sleep(60)
        """,
        "python main.py & until [ -e ready ]; do sleep 0.05; done; kill $!; wait $!",
    ),
    "a closed pipe": Program(
        "PROBE\nimport os, time\nos.close(1)\nwhile not os.path.exists('read'): time.sleep(0.01)",
        "python main.py | (cat; touch read)",
    ),
    "workers": Program(
        """
        PROBE
        import multiprocessing
        def show(number):
            print(number, __name__, torch.ones(1))
        if __name__ == "__main__":
            print(list(torch.utils.data.DataLoader(range(4), num_workers=2)))
            torch.multiprocessing.spawn(show)
        """,
        is_warm=None,
    ),
    "pickle": Program(
        """
        import dataclasses, importlib.util, pickle, sys
        print(importlib.util.find_spec("torch").origin, "torch" in sys.modules)
        PROBE
        @dataclasses.dataclass
        class Config:
            weights: torch.Tensor
        torch.manual_seed(3)
        print(pickle.loads(pickle.dumps(Config(torch.rand(2)))), torch.__spec__.loader.name)
        print(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)))
        """
    ),
    "a new interpreter in its place": Program(
        "PROBE\nimport os, sys; os.execv(sys.executable, ['python', '-c', 'import torch; exit(4)'])"
    ),
    "a sitecustomize": Program(
        "PROBE", "PYTHONPATH=site python main.py", {"site/sitecustomize.py": "print('customized')"}
    ),
    "flags": Program(
        "PROBE\nimport sys; assert 0; print(sys.flags, sys.warnoptions, sys.stdout.write_through)",
        "PYTHONUNBUFFERED= python -O -W ignore main.py",
    ),
    "a hash seed": Program(
        "PROBE\nprint(hash('a'))", "PYTHONHASHSEED=5 python main.py", is_warm=None
    ),
    "a module that hides one of the library's": Program(
        "import csv\nPROBE",
        files={"csv.py": "print('my own')\nreader = writer = DictReader = None"},
        is_warm=None,
    ),
}


def pick(*names):
    return {name: PROGRAMS[name] for name in names}


def compare(local, programs, *options):
    """Run them all in one job, both ways. Returns the warm launch."""
    script, names = ["export FORKS=$PWD/forks"], list(programs)
    for name, program in programs.items():
        for file, text in {"main.py": program.text, **program.files}.items():
            local.write(f"given/{name}/{file}", textwrap.dedent(text).replace("PROBE", PROBE))
        source = shlex.quote(f"given/{name}")
        script.append(f"echo == {name!r} | tee -a $FORKS; rm -rf here; cp -r {source} here")
        script.append(f"(cd here; {program.command}) 2>&1; echo status $?")
    words = ["run", "--local", "1", *options, local.write("all.sh", "\n".join(script))]
    cold = local.call(*words)
    (local.folder / "forks").unlink()
    warm = local.call("run", "--warm", *words[1:])
    for name, expected, seen in zip(names, _parts(cold.stdout), _parts(warm.stdout), strict=True):
        assert seen == expected, "\n".join(
            [name, *difflib.ndiff(expected.split("\n"), seen.split("\n"))]
        )
    for name, parents in zip(names, _parts((local.folder / "forks").read_text()), strict=True):
        assert programs[name].is_warm in (None, "slwatch-" in parents), (name, warm.stderr)
    assert "warning" not in warm.stderr, warm
    return warm


def _parts(output):
    """What differs between any two jobs is left out."""
    output = re.sub(
        r"/sshlaunch-\d+/[\w.]+|(PORT|port)', '\d+|^\[local0:0\] ", "", output, flags=re.M
    )
    return re.split(r"^== .*\n", output, flags=re.M)[1:]
