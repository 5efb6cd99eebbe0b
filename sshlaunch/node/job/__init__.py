"""The running job: its processes, its output, its ranks and its end."""
