"""--deps: the job's Python environment. uv does the work, here and on the nodes.

lock      the user's file as exact versions
supply    what a node lacks and cannot fetch: uv, Python and packages
provide   builds the environment on the nodes that do not have it
"""
