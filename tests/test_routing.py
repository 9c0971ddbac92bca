"""`route` and `nn.MoE` against transformers' own routers and blocks."""

import pytest
import torch
import transformers as tf
from oracle import assert_rows_close
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

import mxtile
from mxtile.nn import Experts, MoE

SIZES = {"hidden_size": 64, "num_experts_per_tok": 3, "experts_implementation": "eager"}
DEEPSEEK = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}


def randomised(module):
    for tensor in module.state_dict().values():
        tensor.normal_(0, 0.2)
    return module.eval()


def check(block, **options):
    ours = MoE(block.gate.weight, Experts(block.experts.gate_up_proj, block.experts.down_proj), 3, **options)
    x = torch.randn(2, 20, 64)
    with torch.no_grad():
        assert_rows_close(ours(x), block(x), 1e-5)


def test_softmax_without_renormalising():
    check(
        randomised(OlmoeSparseMoeBlock(tf.OlmoeConfig(**SIZES, intermediate_size=32, num_experts=8))), renormalize=False
    )


def test_gated_shared_expert():
    config = tf.Qwen2MoeConfig(
        **SIZES, moe_intermediate_size=32, shared_expert_intermediate_size=48, num_experts=8, norm_topk_prob=True
    )
    block = randomised(Qwen2MoeSparseMoeBlock(config))
    check(block, shared=block.shared_expert, shared_gate=block.shared_expert_gate.weight)


def test_groups_with_a_correction_bias_and_shared_experts():
    block = randomised(DeepseekV3MoE(tf.DeepseekV3Config(**SIZES, **DEEPSEEK)))
    mlp = block.shared_experts
    shared = Experts(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])[None], mlp.down_proj.weight[None])
    check(
        block,
        shared=shared,
        scoring="sigmoid",
        correction_bias=block.gate.e_score_correction_bias,
        groups=4,
        top_groups=2,
        scale=2.5,
    )


def test_groups_ranked_by_their_best():
    block = randomised(DeepseekV2Moe(tf.DeepseekV2Config(**SIZES, **DEEPSEEK, topk_method="group_limited_greedy")))
    check(block, shared=block.shared_experts, renormalize=False, groups=4, top_groups=2, group_top_k=1, scale=2.5)


def test_the_default_is_a_softmax_over_the_chosen():
    logits, weights, ids = randomised(GptOssTopKRouter(tf.GptOssConfig(**SIZES, num_local_experts=8)))(
        torch.randn(30, 64)
    )
    torch.testing.assert_close(mxtile.route(logits, 3), (ids, weights))


def test_sqrt_softplus():
    ids, weights = mxtile.route(torch.tensor([0.0, 3.0, -1.0]), 2, "sqrt_softplus", renormalize=False)
    assert ids.tolist() == [1, 0] and weights.tolist() == pytest.approx([1.746021, 0.832555])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top_k": 9}, "top_k must be an integer from 1 to 8"),
        ({"top_k": 5, "groups": 4, "top_groups": 2}, "from 1 to 4"),
        ({"groups": 3}, "groups must divide"),
        ({"scoring": "max"}, "scoring must be"),
        ({"correction_bias": torch.ones(7)}, "correction_bias must have shape"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        mxtile.route(torch.ones(2, 8), **{"top_k": 2, **options})
