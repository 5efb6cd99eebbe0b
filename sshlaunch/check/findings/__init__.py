"""Turns what `sshlaunch check` saw into its table and its findings. No I/O."""
