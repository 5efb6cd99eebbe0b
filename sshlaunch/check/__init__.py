"""`sshlaunch check`: asks the nodes, and runs an all-reduce on them. `diagnose` judges."""
