"""Runs the job in a container, so that the rest of the agent hardly notices.

The container shares the node's process numbers, network and user. So the agent can read and signal
the job's processes as it does any others, and the hook reaches its socket through a mount.

The container's first process is ours: `init`, run by the node's own Python, which is mounted there.
The image therefore needs neither a Python nor a shell. Init surveys the image, runs --setup, and
starts the job's processes on the agent's own pipes. The command and its variables reach it through
a socket, and the runtime never sees them. When that socket closes, init kills the job and exits,
which removes the container, whoever owns it.

    agent ── docker run ┄┄ the engine ── init ── torchrun ── ranks
      └──────────────── a socket ─────────┘

runtimes   how the runtimes differ, and their command lines
images     finding a runtime that works, and pulling
mounts     what the container sees of the node
container  the survey of a job that has an image
instance   one running container, as the agent sees it
unsaved    noticing outputs that would be lost with the container
removal    making sure that the container is gone

Init is `node.container_init`. It and this package are sent to a node only for a job with an image.
"""
