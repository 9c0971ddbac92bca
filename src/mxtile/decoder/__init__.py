"""Whole steps of a transformer on the CPU, each in one launch of the team.

A `description` says what a model is, in tensors and numbers, and `reference` says what that means. `stages` turns it
into a list of stages, which `step` runs over a ragged batch of sequences whose keys and values are in the `cache`.
Nothing here knows of transformers, or of any family.
"""
