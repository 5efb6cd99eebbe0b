"""A server and a client for --forward."""

import subprocess
import sys

ECHO = """
import socket, sys, threading
def echo(peer):
    with peer:
        peer.sendall(socket.gethostname().encode() + b"\\n")
        while data := peer.recv(1 << 16):
            peer.sendall(data)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
while True:
    threading.Thread(target=echo, args=[server.accept()[0]]).start()
"""
CLIENT = """
import os, socket, sys, threading
peer = socket.create_connection(("localhost", int(sys.argv[1])))
def send():
    while data := os.read(0, 1 << 16):
        peer.sendall(data)
    peer.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
while data := peer.recv(1 << 16):
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
"""
PYTHON = [sys.executable, "-S"]


def talk(lab, port):
    return lab.start("-c", CLIENT, port, program=PYTHON, stdin=subprocess.PIPE)
