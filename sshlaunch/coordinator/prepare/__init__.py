"""The steps before a start: survey, sync, reserve, try the network, and start."""
