"""The queue's daemon: one process for each user on the launcher, while a submitted job is left.

main          the process and its socket
manager       which jobs there are, and the loop that gives them their turns
submissions   what is known about the jobs of one `submit`
hosts         the watchers of all hosts that a job waits for
watcher       one connection to a host, which shows its GPUs and holds our places there
attend        one job, from its turn to its end
schedule      which of the waiting jobs may start. It does no I/O
precheck      what `submit` checks at once, in its own process

The records hold everything except the values of variables, so the daemon may be killed at any time.
It is separate from the daemon of --warm, so that ending the warm daemon does not affect the queue.
"""
