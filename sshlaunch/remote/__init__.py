"""Work around a job that is no job itself: `exec`, `push` and `pull`."""
