"""The scalar code that deals work to threads and calls the kernels, compiled by Numba.

Every thread of a team runs a driver's `work(job)`. Work is claimed from counters, and a thread only ever waits for
work that another has already claimed, so any number of threads, down to one, finishes a job.
"""
