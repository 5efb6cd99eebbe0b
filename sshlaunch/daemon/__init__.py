"""One process for each user on the launcher, started by the first launch with --warm.

It keeps the SSH connections, and through each a holder of warm processes on that node. A second
process has imported `sshlaunch run`, and forks for each typed command. The daemon steers no job,
so it may end at any time: a job's coordinator then logs in by itself.
"""
