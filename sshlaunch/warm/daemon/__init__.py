"""One process for each user on the launcher, started by the first launch with --warm.

The daemon keeps the SSH connections open, and through each one runs a warm server on the node. A
second process has imported `sshlaunch run`, and forks for each typed command. The daemon controls
no job, so it may end at any time: a job's coordinator then logs in by itself.
"""
