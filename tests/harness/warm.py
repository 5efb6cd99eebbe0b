import json

# The first line says whether the process is a fork, which only its real parent gives away.
HEAD = """
import os, sys, time, torch
parent = open("/proc/self/stat").read().split()[3]
print("warm" if open(f"/proc/{parent}/comm").read().startswith("slwatch-") else "cold")
"""


def launch(launcher, *words, **options):
    return launcher.start("run", "--local", "1", "--warm", *words, **options)


def parents(launcher):
    hosts = json.loads(launcher.call("warm", "--json").stdout)["hosts"]
    return [process for host in hosts for process in host["processes"]]
