"""The one place that decides what happens to a job, and the loop that carries it out."""
