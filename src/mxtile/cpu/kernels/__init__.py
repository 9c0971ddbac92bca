"""Emitters of vector code. Each takes an instruction set, its compile-time constants, then its run-time arguments."""
