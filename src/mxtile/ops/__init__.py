"""The public operators: they check their arguments, then hand a problem to a back end."""

import mxtile.cpu.team  # noqa: F401  # it must see every fork, including those before its first job
