"""The public operators: they check their arguments, then hand a problem to a back end."""
