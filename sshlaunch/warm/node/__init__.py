"""Starts a job's Python as a fork of one that has already imported torch. Linux only.

    server ── parent ── monitor ── fork           agent ── bash ── stand-in

server     the warm server: one on each node, while the launcher's daemon keeps its connection
parent     has imported torch and the preloads, with one launch's variables, and only forks
stand-in   the `python` that the job started. It asks for a fork, passes signals on to it, and
           exits as the fork does. If a fork would behave differently, it runs the program itself
monitor    tells the stand-in how the fork has ended, and adopts the fork's orphans

These files go only to the warm server, which stores them beside a copy of the hook.
"""
