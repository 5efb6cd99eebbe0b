"""One virtual environment per framework, since their pins on transformers disagree.

`python -m tests.e2e.frameworks.venvs [NAME...]` makes them ahead of the tests, which otherwise make
them on first use.
"""

import fcntl
import json
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[3] / ".venv-frameworks"
TORCH = "torch==2.13.0"
PACKAGES = {
    "trainer": ["transformers==5.27.1", "accelerate==1.16.0"],
    "launchers": [
        *("accelerate==1.16.0", "transformers==5.27.1", "deepspeed==0.20.3", "lightning==2.6.6"),
        *("hydra-core==1.3.8", "uv==0.13.15"),
    ],
    "megatron": ["megatron-core==0.16.1"],
    "llamafactory": ["llamafactory==0.9.5"],
    "ray": ["ray==2.61.0", "numpy"],
    "swift": ["ms-swift==4.6.0"],
}
# Text training needs none of these, and the first two do not load beside a CPU build of torch.
LLAMAFACTORY_LEFT_OUT = {"torchvision", "torchaudio", "gradio", "modelscope"}


def ensure(name):
    """The folder of this framework's venv, made anew if it is missing, unfinished or outdated."""
    venv = ROOT / name
    stamp = venv / "installed.txt"
    wanted = "\n".join([TORCH, *PACKAGES[name]])
    ROOT.mkdir(exist_ok=True)
    with open(ROOT / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
            install(venv, TORCH)
            if name == "llamafactory":
                install_llamafactory(venv)
            else:
                install(venv, TORCH, *PACKAGES[name])
            stamp.write_text(wanted)
    return venv


def install(venv, *arguments):
    subprocess.run([venv / "bin/python", "-m", "pip", "install", "-q", *arguments], check=True)


def install_llamafactory(venv):
    install(venv, "--no-deps", *PACKAGES["llamafactory"])
    declared = evaluate(venv, "importlib.metadata.requires('llamafactory')")
    needed = [
        str(requirement)
        for requirement in map(Requirement, declared)
        if requirement.name not in LLAMAFACTORY_LEFT_OUT
    ]
    install(venv, TORCH, *needed)
    # LLaMA-Factory imports torchaudio at the top of a module, and uses it only for audio data.
    Path(evaluate(venv, "sysconfig.get_path('purelib')"), "torchaudio.py").touch()


def evaluate(venv, expression):
    code = f"import importlib.metadata, json, sysconfig; print(json.dumps({expression}))"
    return json.loads(subprocess.check_output([venv / "bin/python", "-c", code]))


if __name__ == "__main__":
    for framework in sys.argv[1:] or PACKAGES:
        print(ensure(framework), flush=True)
