"""Expert parallelism over torch.distributed."""

from mxtile.parallel.layer import ExpertParallel
from mxtile.parallel.placement import share

__all__ = ["ExpertParallel", "share"]
