"""The process that sshd starts, and the requests that it serves without any job."""
