"""Simulated NVIDIA programs for a node's PATH.

    gpus = Gpus(lab.cluster.bin("node1"), 4)   # nvidia-smi, dcgmi and nvidia-cuda-mps-control
    gpus.occupy(0)                             # a colleague's process
    gpus.change(1, used=5000)                  # memory that a container uses
    gpus.set(driver="mismatch")                # or "unloaded", "hangs", "no-devices", "lost"

The programs read machine.json, and keep what they change in files beside it.
"""

import json
import os
import sys
import uuid
from pathlib import Path

PROGRAMS = {"nvidia-smi": "smi.py", "dcgmi": "dcgmi.py", "nvidia-cuda-mps-control": "mps.py"}
# Every user of a cluster must be able to run it.
PYTHON = "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else sys.executable


class Gpus:
    def __init__(self, folder, count, name="NVIDIA H100 80GB HBM3", memory=81559, **settings):
        self.folder = Path(folder)
        self._state = self.folder / "simulated"
        self._state.mkdir(parents=True)
        self._state.chmod(0o777)
        for program, source in PROGRAMS.items():
            text = Path(__file__).with_name(source).read_text()
            (self.folder / program).write_text(f"#!{PYTHON} -IS\n{text}")
            (self.folder / program).chmod(0o755)
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        gpu = {"name": name, "memory": memory, "used": 0, "load": 0, "mode": "Default"}
        gpu |= {"mig": False, "cpus": "0-63", "health": "Healthy", "incident": ""}
        gpu |= {"display": False, "addressing": "None", "temperature": 31}
        self._machine = {
            "gpus": [{**gpu, "uuid": one, "processes": []} for one in self.uuids],
            "driver": "works",
            "driver_version": "590.48.01",
            "engine": "localhost:5555",
            "dcgm_ids": list(range(count)),
            "mps": "works",  # or "fails", "silent", "ignores-quit"
        }
        self.set(**settings)

    def set(self, **settings):
        assert settings.keys() <= self._machine.keys()
        self._machine |= settings
        draft = self._state / "draft"
        draft.write_text(json.dumps(self._machine))
        draft.chmod(0o644)
        draft.replace(self._state / "machine.json")

    def change(self, index, **values):
        assert values.keys() <= self._machine["gpus"][index].keys()
        self._machine["gpus"][index] |= values
        self.set()

    def occupy(self, index, pid=424242, name="/opt/conda/bin/python", memory=512, kind="C"):
        """`kind` is C for a process that computes, G for one that draws, or C+G."""
        gpu = self._machine["gpus"][index]
        processes = [*gpu["processes"], [pid, name, memory, kind]]
        load = 100 if kind == "C" else gpu["load"]
        self.change(index, processes=processes, used=gpu["used"] + memory, load=load)

    def vacate(self, index):
        self.change(index, processes=[], used=0, load=0)

    @property
    def engine(self):
        """The DCGM host engine's `groups` and `jobs`, and how many groups were ever `made`."""
        return json.loads((self._state / "engine.json").read_text())

    @property
    def mps_events(self):
        """[what happened, the daemon's CUDA_VISIBLE_DEVICES, its pipe folder], in order."""
        path = self._state / "mps.log"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []
