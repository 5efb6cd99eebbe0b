"""The survey: finds the job's folder, environment, Python and network before the start."""
