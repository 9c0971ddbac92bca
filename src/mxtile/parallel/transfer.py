"""An asynchronous all-to-all."""

from datetime import timedelta

import torch
import torch.distributed as dist

_TAG = 0x6D78  # keeps these messages apart from the program's own
_GLOO_DEVICE = "cpu"


class Transfer:
    """Sizes count along the first axis. Transfers must be sent in the order in which they were made.

    Gloo's all-to-all lets a peer send only after its own data has gone, so the two directions of a link take turns.
    A `bulk` transfer, whose time the link decides, posts its receives as soon as it is made, and runs both ways at
    once. All ranks must agree on which transfers those are.
    """

    def __init__(self, group: "dist.ProcessGroup", received: torch.Tensor, expected: list[int], bulk: bool) -> None:
        self._group, self._received, self._expected = group, received, expected
        self._works: list[dist.Work] = []
        self._peers: list[int] | None = None
        if bulk and received.device.type == _GLOO_DEVICE:
            self._rank, parts = group.rank(), received.split_with_sizes(expected)
            self._peers, self._own = [*range(self._rank + 1, len(parts)), *range(self._rank)], parts[self._rank]
            self._works += (group.recv([parts[peer]], peer, _TAG) for peer in self._peers if expected[peer])

    def send(self, sent: torch.Tensor, sizes: list[int], timeout: timedelta | None = None) -> "Transfer":
        """`timeout` replaces the group's, for a transfer that is not bulk."""
        if self._peers is None:
            options = dist.distributed_c10d.AllToAllOptions()
            options.asyncOp, options.timeout = True, timeout or options.timeout
            self._works.append(self._group.alltoall_base(self._received, sent, self._expected, sizes, options))
        else:
            parts = sent.split_with_sizes(sizes)
            self._works += (self._group.send([parts[peer]], peer, _TAG) for peer in self._peers if sizes[peer])
            self._own.copy_(parts[self._rank])
        return self

    def wait(self) -> torch.Tensor:
        timeout = timedelta(0)  # the operation's own
        if self._peers is not None:  # Gloo's sends and receives ignore `set_timeout`
            timeout = self._group._get_backend(self._received.device).options._timeout
        for work in self._works:
            work.wait(timeout)
        return self._received
