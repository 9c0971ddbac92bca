"""The scalar code that deals work to threads and calls the kernels, compiled by Numba.

A team is launched on `stages.work`, which takes it through a list of stages. A stage's body is the `work` of another
module here, and every body has the same arguments:

    counters  the address of the stage's own counters, which start at zero
    job       the address of its job, a record from `jobs` or `step_jobs`
    scratch   the address of memory that it may overwrite
    rows      how many rows or tokens it has this time
    thread    which of the `threads` that may take part this is

Work is claimed from the counters, and a body returns when none is left to claim. A thread only ever waits for work
that another has already claimed, so any number of threads, down to one, finishes a stage.
"""
