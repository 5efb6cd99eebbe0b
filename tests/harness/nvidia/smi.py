"""nvidia-smi, after captures of driver 590 on an H100, an H200 with MIG, and a desktop's card."""

import json
import os
import sys
import time

STATE = os.path.join(os.path.dirname(__file__), "simulated")
with open(os.path.join(STATE, "machine.json")) as file:
    MACHINE = json.load(file)
GPUS = MACHINE["gpus"]
RESERVED = 479
FAILURES = {
    "mismatch": (
        18,
        "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 590.48",
    ),
    "unloaded": (
        9,
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
        "Make sure that the latest NVIDIA driver is installed and running.\n",
    ),
    "no-devices": (6, "No devices were found"),
    "lost": (15, "Unable to determine the device handle for GPU0000:18:00.0: Unknown Error"),
}


def fail(status, text):
    print(text)
    sys.exit(status)


def gpu_row(index, gpu):
    memory = gpu["memory"]  # None where it is the host's, as on a GB10
    row = {
        "index": index,
        "uuid": gpu["uuid"],
        "name": gpu["name"],
        "memory.total": (memory, "MiB"),
        "memory.used": (memory and gpu["used"], "MiB"),
        "memory.free": (memory and memory - gpu["used"] - RESERVED, "MiB"),
        "utilization.gpu": (None if gpu["mig"] else gpu["load"], "%"),
        "temperature.gpu": gpu["temperature"],
        "driver_version": MACHINE["driver_version"],
        "compute_mode": gpu["mode"],
    }
    if int(MACHINE["driver_version"].split(".")[0]) >= 450:
        row["mig.mode.current"] = "Enabled" if gpu["mig"] else "Disabled"
    return row


def process_rows():
    return [
        {"gpu_uuid": gpu["uuid"], "pid": pid, "process_name": name, "used_gpu_memory": (mb, "MiB")}
        for gpu in GPUS
        for pid, name, mb, kind in gpu["processes"]
        if "C" in kind
    ]


def report():
    def line(depth, name, value):
        print(f"{'    ' * depth + name:55}: {value}")

    for index, gpu in enumerate(GPUS):
        print(f"\nGPU 00000000:{index + 1:02X}:00.0")
        line(1, "Display Active", "Enabled" if gpu["display"] else "Disabled")
        line(1, "Addressing Mode", gpu["addressing"])
        line(1, "GPU UUID", gpu["uuid"])
        print("    Processes")
        for pid, name, mb, kind in gpu["processes"]:
            line(2, "Process ID", pid)
            line(3, "Type", kind)
            line(3, "Name", name)
            line(3, "Used GPU Memory", f"{mb} MiB")


def query(fields, rows, style):
    def cell(value):
        value, unit = value if isinstance(value, tuple) else (value, "")
        if value is None:
            return "[N/A]"
        return f"{value} {unit}" if unit and "nounits" not in style else str(value)

    for field in fields:
        if rows and field not in rows[0]:
            fail(2, f'Field "{field}" is not a valid field to query.\n')
    if "noheader" not in style:
        print(", ".join(fields))
    for row in rows:
        print(", ".join(cell(row[field]) for field in fields))


def topology():
    names = [f"GPU{index}" for index in range(len(GPUS))] + ["NIC0"]
    print("\t\x1b[4m" + "\t".join(names) + "\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m")
    for name, gpu in zip(names, [*GPUS, None]):  # noqa: B905
        links = "\t".join(" X " if other == name else "SYS" for other in names)
        print(f"{name}\t{links}\t" + (f"{gpu['cpus']}\t0\t\tN/A" if gpu else "\t\t\t"))
    print("\nLegend:\n\n  X    = Self")


def add_live_processes():
    """Those that use the simulated CUDA of cuda.py."""
    for name in os.listdir(STATE):
        pid = name[len("process-") :]
        if name.startswith("process-") and os.path.exists(f"/proc/{pid}/exe"):
            with open(os.path.join(STATE, name)) as file:
                uuid, mb = json.load(file)
            (gpu,) = [gpu for gpu in GPUS if gpu["uuid"] == uuid]
            gpu["processes"].append([int(pid), "python", mb, "C"])
            gpu["used"] += mb


def main(words):
    add_live_processes()
    if MACHINE["driver"] == "hangs":
        time.sleep(600)
    if MACHINE["driver"] in FAILURES:
        fail(*FAILURES[MACHINE["driver"]])
    options = {word.partition("=")[0]: word.partition("=")[2].split(",") for word in words}
    if words == ["topo", "-m"]:
        topology()
    elif words == ["-q"]:
        report()
    elif "--query-gpu" in options:
        rows = [gpu_row(index, gpu) for index, gpu in enumerate(GPUS)]
        query(options["--query-gpu"], rows, options["--format"])
    elif "--query-compute-apps" in options:
        query(options["--query-compute-apps"], process_rows(), options["--format"])
    else:
        fail(2, "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.\n")


main(sys.argv[1:])
