"""Work on the hosts that is no job itself: `exec`, `push`, `pull` and `rm`."""
