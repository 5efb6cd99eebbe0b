"""How the processes of sshlaunch talk to each other. Standard library of Python 3.8 only.

frames    how messages and output become bytes
link      requests, their replies, and the dispatcher
errors    the errors that users see, and how they travel
local     Unix sockets, descriptors, and a link whose calls block
channel   a link that never blocks its event loop
status    what a node knows about a job. It has only types, and is not sent to the nodes

Each of the other modules declares the requests of one feature.
"""

# Raise this whenever a request or a reply changes. Processes of different versions never talk.
VERSION = 4
