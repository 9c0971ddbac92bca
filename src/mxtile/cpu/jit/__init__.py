"""From Python to machine code: a typed vector builder, the compiler, and its cache."""
