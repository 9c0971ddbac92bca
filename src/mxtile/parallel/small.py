"""The rest of a round whose opening held every batch. Each rank picks out its own routes, and returns their outputs.

With a token or two on each rank, this Python takes as long as the transfers, so it plans as little as it can.
"""

import numpy as np

from mxtile.parallel.channel import Channel
from mxtile.parallel.opening import Offer, Opening
from mxtile.parallel.placement import Placement
from mxtile.parallel.steps import Returned, Steps


def finish(channel: Channel, placement: Placement, steps: Steps, offer: Offer, opening: Opening) -> Returned:
    owners = placement.owners(offer.ids).ravel()
    going = np.bincount(owners, minlength=channel.ranks)[: channel.ranks].tolist()
    returned = offer.rows.new_empty(sum(going), steps.outputs.row_bytes)
    back = channel.receive(returned, going, bulk=max(opening.headers.waves) > 1)

    each, picked, experts = max(opening.headers.tokens), [], []
    for sender in range(channel.ranks):
        ids = opening.ids(sender)
        tokens, slots = (placement.owners(ids) == channel.rank).nonzero()
        picked.append(sender * each + tokens)
        experts.append(ids[tokens, slots])
    rows = opening.rows(each, steps.tokens.row_bytes).index_select(0, steps.on_device(np.concatenate(picked)))
    local = steps.on_device(np.concatenate(experts) - placement.run(channel.rank).start)
    back.send(steps.compute(rows, local), [len(routes) for routes in picked])

    # Outputs come back ordered by rank and then by slot.
    positions = np.where(owners < channel.ranks, owners.argsort(kind="stable").argsort(), -1)
    return Returned(back.wait(), positions, [local])
