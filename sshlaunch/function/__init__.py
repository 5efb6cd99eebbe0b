"""`sshlaunch.call`: a job whose command is a Python function.

packing    makes one archive of the function, its arguments, `rank.py` and cloudpickle
rank       runs from that archive on each rank, and leaves the result in a file beside it
calling    launches the job, prints its output, and unpickles the results

`coordinator/lifecycle/function.py` and `node/job/function.py` carry the files through the link.
"""
