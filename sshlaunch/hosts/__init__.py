"""Reaching the hosts: a connection, a session that is no job, and a job's node."""
