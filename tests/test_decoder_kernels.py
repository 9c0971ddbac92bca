"""Descriptions that belong to no family, against the decoder's reference. This also runs under an emulator."""

from functools import partial

import pytest
import torch
from test_isas import each_isa  # noqa: F401

import mxtile
from mxtile.decoder import reference
from mxtile.decoder.cache import CachedSequence
from mxtile.decoder.description import Block, Dense, GroupedAttention, Mlp, Moe, Norm, Transformer
from mxtile.decoder.step import Decoder, NewTokens
from mxtile.problems import Routing

HIDDEN = 520  # long enough for float weights to be read by rows, and no multiple of a register


def dense(outputs, inputs=HIDDEN):
    return Dense(torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs) / 4)


def norm(size=HIDDEN):
    return Norm(1 + torch.randn(size) / 4, 1e-5)


def scaled_by_id(seen, x, ids, weights):
    seen.append(ids.clone())
    return x * (weights * (ids + 1.0).sqrt()).sum(1, keepdim=True) / 10


def described(routing, experts, has_bias, seen):
    attention = GroupedAttention(
        query=dense(6 * 40),
        key=dense(2 * 40),
        value=dense(2 * 40),
        output=dense(HIDDEN, 6 * 40),
        head_width=40,
        scale=0.2,
        window=35,
        sinks=torch.randn(6),
        query_norm=norm(40),
        key_norm=norm(40),
    )
    moe = Moe(
        router=dense(experts),
        routing=routing,
        experts=partial(scaled_by_id, seen),
        correction_bias=torch.randn(experts) / 8 if has_bias else None,
        shared=Mlp(dense(50), dense(50), dense(HIDDEN, 50), mxtile.SwiGLU()),
        shared_gate=dense(1),
    )
    blocks = (Block(norm(), attention, norm(), moe),)
    return Transformer(torch.randn(30, HIDDEN), torch.logspace(0, -4, 9), blocks, norm(), dense(30), 1.1, 2.0, 0.5)


def check(routing, experts, has_bias):
    seen = []
    model = described(routing, experts, has_bias, seen)
    ids, positions = torch.randint(30, (70,)), torch.arange(70) + 100_000
    decoder = Decoder(model)
    sequence = CachedSequence(decoder.layout)
    parts = zip(ids.split([69, 1]), positions.split([69, 1]))
    got = torch.cat([decoder.step([NewTokens(sequence, a.tolist(), b.tolist(), len(a))]) for a, b in parts])
    want = reference.logits(model, ids, positions)
    assert torch.equal(torch.cat(seen[:2]), seen[2])
    assert ((got - want).norm(dim=1) < 1e-4 * want.norm(dim=1)).all()


def test_each_instruction_set(each_isa):  # noqa: F811
    check(Routing(3, "sigmoid", groups=4, top_groups=2, scale=2.5), experts=20, has_bias=True)


@pytest.mark.parametrize(
    ("routing", "experts", "has_bias"),
    [
        (Routing(8), 128, False),
        (Routing(4, renormalize=False), 60, False),
        (Routing(6, groups=8, top_groups=3, group_top_k=1, renormalize=False, scale=16.0), 160, False),
        (Routing(2), 3, True),
        (Routing(8, "sigmoid", groups=8, top_groups=4), 256, True),
        (Routing(6, "sqrt_softplus", scale=1.5), 33, True),
        (Routing(1, "sigmoid", renormalize=False), 1, False),
    ],
)
def test_every_router(routing, experts, has_bias):
    check(routing, experts, has_bias)


@pytest.mark.parametrize("logit", [0.0, torch.nan, torch.inf, -torch.inf])
def test_experts_are_distinct_whatever_the_logits(logit):
    seen = []
    model = described(Routing(3, "sigmoid", groups=4, top_groups=2, scale=2.5), 20, True, seen)
    router = model.blocks[0].mlp.router
    router.weight.zero_()
    router.bias.fill_(logit)
    decoder = Decoder(model)
    decoder.step([NewTokens(CachedSequence(decoder.layout), [1], [0], 1)])
    assert len(set(seen[0][0].tolist()) & set(range(20))) == 3
