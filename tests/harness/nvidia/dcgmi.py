"""dcgmi and its host engine, after DCGM's source and manual. Errors go to stdout."""

import fcntl
import json
import os
import sys
import time

STATE = os.path.join(os.path.dirname(__file__), "simulated")
with open(STATE + "/machine.json") as file:
    MACHINE = json.load(file)
GPUS = {number: MACHINE["gpus"][index] for index, number in enumerate(MACHINE["dcgm_ids"])}
WORDS = sys.argv[2:]
WATTS, PEAK = 400, 30 << 30  # GPU number N draws N more, and peaks N GiB higher


def value(flag):
    return WORDS[WORDS.index(flag) + 1] if flag in WORDS else None


def fail(text, status=253):
    print(text)
    sys.exit(status)


def chosen(engine, flag="-g"):
    return engine["groups"].get(value(flag)) or fail("Error: The Group is not found.")


def discovery(engine):
    rule = f"+{'-' * 8}+{'-' * 70}+"
    print(f"{len(GPUS)} GPUs found.\n{rule}\n| GPU ID | {'Device Information':<69}|\n{rule}")
    for number, gpu in sorted(GPUS.items()):
        print(f"| {number:<7}| Name: {gpu['name']:<63}|")
        print(f"|        | PCI Bus ID: {f'00000000:{number + 24:02X}:00.0':<57}|")
        print(f"|        | Device UUID: {gpu['uuid']:<56}|\n{rule}")
    print("0 NvSwitches found.\n+-----------+\n| Switch ID |\n+-----------+\n+-----------+")


def group(engine):
    if "-d" in WORDS:
        chosen(engine, "-d")
        del engine["groups"][value("-d")]
        print(f"Successfully removed group {value('-d')}")
        return
    if len(engine["groups"]) >= 62:
        fail("Error: Cannot create group. Return: Max limit reached for the object")
    engine["made"] += 1
    made = engine["groups"][str(engine["made"] + 1)] = {"gpus": [], "watches": []}
    print(f'Successfully created group "{value("-c")}" with a group ID of {engine["made"] + 1}')
    made["gpus"] = [int(word) for word in value("-a").split(",")]
    if set(made["gpus"]) - set(GPUS):
        fail("Error: Unable to perform add of GPU in group. Return: Bad parameter passed")
    print("Add to group operation successful.")


def health(engine):
    members = chosen(engine)
    if "-s" in WORDS:
        members["watches"].append("health")
        print("Health monitor systems set successfully.")
        return
    if "health" not in members["watches"]:
        fail("Error: Health watches not enabled. Please enable watches. ")
    body, overall = {}, "Healthy"
    for number in members["gpus"]:
        state, words = GPUS[number]["health"], GPUS[number]["incident"].split()
        if state != "Healthy":
            overall = state if overall != "Failure" else overall
            lines = [" ".join(words[start : start + 6]) for start in range(0, len(words), 6)]
            errors = {"children": {"Memory system": {"overflow": lines, "value": state}}}
            entry = {"children": {"Errors": errors}, "value": state}
            body.setdefault("GPU", {"children": {}})["children"][str(number)] = entry
    body["Overall Health"] = {"value": overall}
    print(json.dumps({"body": body, "header": ["Health Monitor Report"]}, indent="\t"))


def table(title, seconds, number):
    rows = {
        "Total Execution Time (sec)": f"{seconds:.2f}",
        "No. of Processes": 1,
        "Energy Consumed (Joules)": round(seconds * (WATTS + number)),
        "Power Usage (Watts)": f"Avg: {WATTS + number}, Max: 699.1, Min: 97.4",
        "Max GPU Memory Used (bytes)": PEAK + (number << 30),
        "SM Utilization (%)": f"Avg: {90 - number}, Max: 100, Min: 0",
        "Memory Utilization (%)": "Avg: 58, Max: 71, Min: 0",
        "PCIe Rx Bandwidth (megabytes)": "Avg: N/A, Max: N/A, Min: N/A",
    }
    if GPUS.get(number, {}).get("name", "").startswith("NVIDIA GeForce"):
        rows["Energy Consumed (Joules)"] = "Not Supported"
        rows["SM Utilization (%)"] = "Avg: N/A, Max: N/A, Min: N/A"
    print(f"+{'-' * 78}+\n| {title:<77}|\n+{'=' * 36}+{'=' * 41}+")
    print(f"|-----  Execution Stats  ------------+{'-' * 41}|")
    for name, cell in rows.items():
        print(f"| {name:<35}| {cell:<40}|")
    print(f"+{'-' * 36}+{'-' * 41}+\n")


def stats(engine):
    jobs = engine["jobs"]
    if "-e" in WORDS:
        chosen(engine)["watches"].append("stats")
        print("Successfully started process watches.")
        return
    name = value("-s") or value("-x") or value("-r") or value("-j")
    if "-s" in WORDS:
        if name in jobs or "stats" not in chosen(engine)["watches"]:
            fail(f"Error: Unable to start recording stats for {name}.")
        jobs[name] = {"gpus": chosen(engine)["gpus"], "start": time.time()}
        print(f"Successfully started recording stats for {name}.")
    elif name not in jobs:
        fail("Error: Unable to retrieve job statistics. Return: No data is available.", 242)
    elif "-x" in WORDS:
        jobs[name]["end"] = time.time()
        print(f"Successfully stopped recording stats for {name}.")
    elif "-r" in WORDS:
        del jobs[name]
        print(f"Successfully removed job {name}.")
    else:
        print(f"Successfully retrieved statistics for job: {name}. ")
        seconds = jobs[name].get("end", time.time()) - jobs[name]["start"]
        for number in jobs[name]["gpus"] if "-v" in WORDS else []:
            table(f"GPU ID: {number}", seconds, number)
        table("Summary", seconds, 63)


def main():
    if value("--host") != MACHINE["engine"]:
        fail(
            f"Error: unable to establish a connection to the specified host: {value('--host')}\n"
            "Error: Unable to connect to host engine. Host engine connection invalid/disconnected.",
            235,
        )
    fcntl.flock(os.open(STATE, os.O_RDONLY), fcntl.LOCK_EX)
    engine = {"groups": {}, "jobs": {}, "made": 0}
    if os.path.exists(STATE + "/engine.json"):
        with open(STATE + "/engine.json") as file:
            engine = json.load(file)
    try:
        {"discovery": discovery, "group": group, "health": health, "stats": stats}[sys.argv[1]](
            engine
        )
    finally:
        with open(STATE + "/engine.new", "w") as file:
            json.dump(engine, file)
        os.replace(STATE + "/engine.new", STATE + "/engine.json")


main()
