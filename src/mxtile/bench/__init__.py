"""Benchmarks: mxtile, its peers and this machine's limits, timed in alternating rounds of one run."""
