"""nvidia-cuda-mps-control, after NVIDIA's manual: a real daemon on a socket in the pipe folder."""

import json
import os
import signal
import socket
import sys

STATE = os.path.join(os.path.dirname(__file__), "simulated")
with open(STATE + "/machine.json") as file:
    BEHAVIOUR = json.load(file)["mps"]
PIPES = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
CONTROL = PIPES + "/control"


def note(event):
    os.umask(0)
    with open(STATE + "/mps.log", "a") as log:
        log.write(f"{event} {os.environ.get('CUDA_VISIBLE_DEVICES')} {PIPES}\n")


def connect():
    link = socket.socket(socket.AF_UNIX)
    return link if link.connect_ex(CONTROL) == 0 else None


def start_daemon():
    if connect():
        sys.exit("An instance of this daemon is already running")
    if BEHAVIOUR == "fails":
        sys.exit("Failed to start MPS control daemon")
    if BEHAVIOUR == "hangs":
        note("hang")
        signal.pause()
    if BEHAVIOUR == "silent":
        with open(os.environ["CUDA_MPS_LOG_DIRECTORY"] + "/control.log", "w") as log:
            log.write("[Control 77] Failed to bind the control socket\n")
        return
    if os.path.exists(CONTROL):
        os.unlink(CONTROL)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(CONTROL)
    listener.listen()
    note("start")
    if os.fork() == 0:
        os.setsid()  # it keeps stdout and stderr
        serve(listener)


def serve(listener):
    while True:
        with listener.accept()[0] as link:
            command = link.recv(100).strip()
            if command == b"get_default_active_thread_percentage":
                link.sendall(b"100.0\n")
            elif command == b"quit" and BEHAVIOUR != "ignores-quit":
                note("quit")
                os.unlink(CONTROL)
                os._exit(0)


def send_command():
    link = connect() or sys.exit("Cannot find MPS control daemon process")
    link.sendall(sys.stdin.buffer.readline() or b"\n")
    sys.stdout.buffer.write(link.recv(100))


start_daemon() if sys.argv[1:] == ["-d"] else send_command()
