"""PEFT over packed layers gives what it gives over floats, or refuses by the layer's name."""

import copy
import pickle

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import mxtile
from mxtile.models import adapters
from mxtile.models.packed_modules import ModelExperts, ModelLinear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def twins(family="qwen3_moe", dense="int8", dtype=torch.float32, **settings):
    """A packed model, and one of transformers alone with the same values."""
    settings = {"num_hidden_layers": 2 if family in ("deepseek_v3", "nemotron_h") else 1, **settings}
    floats = tiny.model(family, dtype, **settings)
    packed = mxtile.quantize_model(copy.deepcopy(floats), "mxfp4", None, dense=dense)
    for name, module in packed.named_modules():
        if isinstance(module, ModelExperts | ModelLinear):
            for key in module.layer.matrices:
                values = module.layer.oriented(key, module.tensors()[key].dequantize(dtype))
                setattr(floats.get_submodule(name), key, torch.nn.Parameter(values))
    return packed, floats


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adapted(model, config):
    """With every trainable value moved from where it starts, so that none can be dropped unnoticed."""
    torch.manual_seed(2)
    model = get_peft_model(model, copy.deepcopy(config)).eval()
    torch.manual_seed(3)
    for parameter in trainable(model).values():
        parameter.data = parameter.data + 0.05 * torch.randn(parameter.shape, dtype=parameter.dtype)
    return model


def assert_trains_alike(ours, theirs):
    assert tiny.distance(tiny.logits(ours), tiny.logits(theirs)) < 1e-4
    assert trainable(ours).keys() == trainable(theirs).keys()
    gradients = []
    for model in (ours, theirs):
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for _, p in sorted(trainable(model).items()) if p.grad is not None])
        )
    assert tiny.distance(*gradients) < 1e-3


def assert_loads_alike(packed, theirs, folder):
    theirs.save_pretrained(folder)
    through_peft = PeftModel.from_pretrained(copy.deepcopy(packed), folder)
    through_transformers = copy.deepcopy(packed)
    through_transformers.load_adapter(str(folder))
    for model in (through_peft, through_transformers):
        assert tiny.distance(tiny.logits(model), tiny.logits(theirs)) < 1e-4


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": r".*\.(q_proj|down_proj)"}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),  # shared experts have these too
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),  # transposed, with biases
        ("granitemoe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
        ("nemotron_h", {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
    ids=str,
)
def test_lora_on_experts(family, targets, tmp_path):
    packed, floats = twins(family)
    config = LoraConfig(r=4, **targets)
    ours, theirs = adapted(copy.deepcopy(packed), config), adapted(floats, config)
    assert any(".experts." in name for name in trainable(ours))
    assert tiny.distance(tiny.logits(ours), tiny.logits(packed)) > 0.01
    assert_trains_alike(ours, theirs)
    assert_loads_alike(packed, theirs, tmp_path)
    assert not any(parameter.numel() == 0 for parameter in ours.parameters())


def test_adapters_on_experts_can_be_switched_copied_and_removed():
    packed, floats = twins()
    before = tiny.logits(packed)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    ours, theirs = adapted(packed, config), adapted(floats, config)
    for model in (ours, theirs):
        torch.manual_seed(4)
        model.add_adapter("second", copy.deepcopy(config))
        model.base_model.set_adapter(["default", "second"])
    expected = tiny.logits(theirs)
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert tiny.distance(tiny.logits(model), expected) < 1e-4
    assert torch.equal(*(model.generate(tiny.IDS[:1], max_new_tokens=3) for model in (ours, theirs)))
    with ours.disable_adapter():
        assert tiny.distance(tiny.logits(ours), before) < 1e-5
    assert tiny.distance(tiny.logits(ours.unload()), before) < 1e-5


def test_add_adapter_of_transformers():
    models = twins()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert_trains_alike(*models)


def test_updated_experts_check_their_ids():
    experts = adapted(twins()[0], LoraConfig(target_modules=["down_proj"])).model.model.layers[0].mlp.experts
    x, weights = torch.randn(2, 128), torch.ones(2, 2)
    result = experts(x, torch.tensor([[-1, 4], [1, 1]]), weights)
    assert not result[0].any()
    torch.testing.assert_close(result[1], 2 * experts(x, torch.tensor([[1, -1], [1, -1]]), weights)[1])
    with pytest.raises(ValueError, match="ids"):
        experts(x, torch.tensor([[0, 5], [1, 1]]), weights)


@pytest.mark.parametrize("saved", ["lm_head", "self_attn"])
def test_modules_to_save_are_trained_in_floats(saved, tmp_path):
    packed, floats = twins()
    config = LoraConfig(target_modules=["down_proj"], modules_to_save=[saved])
    theirs = adapted(floats, config)
    ours = adapted(copy.deepcopy(packed), config)
    ours.load_state_dict(trainable(theirs), strict=False)
    assert_trains_alike(ours, theirs)
    assert_loads_alike(packed, theirs, tmp_path / "theirs")
    ours.save_pretrained(tmp_path / "ours")
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    torch.testing.assert_close(*files)


def test_a_saved_head_has_the_models_dtype():
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, modules_to_save=["lm_head"])
    for config in (lora, prompt):
        packed = twins(dtype=torch.bfloat16)[0]
        widened = peft.prepare_model_for_kbit_training(copy.deepcopy(packed))
        assert adapted(packed, config)(tiny.IDS).logits.dtype == torch.bfloat16
        assert adapted(widened, config)(tiny.IDS).logits.dtype == torch.float32


def test_an_adapter_with_a_layer_for_each_expert(tmp_path):
    """transformers 4 had the experts apart, and published adapters still do."""
    projections = ["gate_proj", "up_proj", "down_proj"]
    LoraConfig(r=2, target_modules=projections).save_pretrained(tmp_path)
    tensors = {
        f"base_model.model.model.layers.0.mlp.experts.{expert}.{projection}.{factor}.weight": torch.randn(shape) / 10
        for expert in range(4)
        for projection in projections
        for factor, shape in (("lora_A", (2, 128)), ("lora_B", (128, 2)))
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    packed, floats = twins()
    expected = tiny.logits(PeftModel.from_pretrained(floats, tmp_path))
    assert tiny.distance(tiny.logits(packed), expected) > 0.1
    assert tiny.distance(tiny.logits(PeftModel.from_pretrained(packed, tmp_path)), expected) < 1e-4


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_biases_are_trained(bias, tmp_path):
    packed, floats = twins("gpt_oss")
    config = LoraConfig(target_modules=["q_proj"], bias=bias)
    ours, theirs = adapted(copy.deepcopy(packed), config), adapted(floats, config)
    assert any(name.endswith("q_proj.base_layer.bias") for name in trainable(ours))
    assert_trains_alike(ours, theirs)
    theirs.save_pretrained(tmp_path)
    assert tiny.distance(tiny.logits(PeftModel.from_pretrained(packed, tmp_path)), tiny.logits(theirs)) < 1e-4


def test_lora_on_a_packed_head(tmp_path):
    """PEFT saves the head's own weights with such an adapter."""
    packed, floats = twins()
    config = LoraConfig(target_modules=["lm_head"])
    assert_loads_alike(packed, adapted(copy.deepcopy(packed), config), tmp_path / "ours")
    adapted(floats, config).save_pretrained(tmp_path / "theirs")
    with pytest.raises(RuntimeError, match=r"lm_head.*plain weight"):
        PeftModel.from_pretrained(copy.deepcopy(packed), tmp_path / "theirs")
    with pytest.raises(ValueError, match="packed lm_head"):
        packed.load_adapter(str(tmp_path / "theirs"))


def test_every_method_that_is_let_through_works():
    settings = {
        "ADALORA": {"total_step": 10},
        "IA3": {"feedforward_modules": ["o_proj"]},
        "VBLORA": {"vector_length": 32},
        "C3A": {"block_size": 32},
        "FOURIERFT": {"n_frequency": 20},
    }
    packed, floats = twins()
    x = torch.randn(2, 3, 128)
    for method in sorted(adapters._METHODS):
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](target_modules=["o_proj"], **settings.get(method, {}))
        routing = {"task_ids": torch.zeros(2, dtype=torch.long)} if method == "POLY" else {}
        outputs = []
        for model in (packed, floats):
            layer = adapted(copy.deepcopy(model), config).get_base_model().model.layers[0].self_attn.o_proj
            outputs.append(layer(x, **routing).detach())
        assert tiny.distance(*outputs) < 1e-4, method


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(target_modules=["q_proj"], use_dora=True), r"DoRA .*self_attn\.q_proj"),
        (LoraConfig(target_modules=["down_proj"], use_dora=True), "use_dora"),  # PEFT refuses it on float ones too
        (LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), r"pissa.*self_attn\.q_proj"),
        (LoraConfig(target_modules=["down_proj"], init_lora_weights="olora"), r"olora.*mlp\.experts"),
        (peft.HRAConfig(target_modules=["q_proj"]), r"HRA .*self_attn\.q_proj"),
        (peft.MissConfig(target_modules=["q_proj"], init_weights="bat"), r"bat.*self_attn\.q_proj"),
        (peft.LNTuningConfig(target_modules=["q_proj"]), r"LN_TUNING .*self_attn\.q_proj"),
        (LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]), r"self_attn\.q_proj\.weight is packed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_the_weights_is_refused_before_any_change(config, message):
    model = twins()[0]
    modules, parameters = list(model.modules()), trainable(model).keys()
    with pytest.raises(ValueError, match=message):
        get_peft_model(model, config)
    assert list(model.modules()) == modules and dict(model.named_parameters()).keys() == parameters


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_moe", {"modules_to_save": ["experts"]}, r"modules_to_save cannot train .*mlp\.experts"),
        ("qwen3_moe", {"modules_to_save": ["mlp"]}, r"modules_to_save cannot train .*mlp\.experts"),
        ("qwen3_moe", {"trainable_token_indices": {"lm_head": [1]}}, "weights of lm_head"),
        ("gpt_oss", {"target_parameters": ["down_proj_bias"]}, r"experts\.down_proj_bias cannot"),
        ("granitemoe", {"trainable_token_indices": [1]}, "lm_head as tied"),
        ("granitemoe", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "lm_head as tied"),
    ],
    ids=str,
)
def test_other_refusals(family, options, message):
    with pytest.raises(ValueError, match=message):
        get_peft_model(twins(family)[0], LoraConfig(target_modules=["q_proj"], **options))


def test_float_layers_of_a_packed_model_take_anything():
    config = LoraConfig(target_modules=["q_proj"], use_dora=True, trainable_token_indices=[5])
    ours, theirs = (adapted(model, config) for model in twins(dense=None))
    assert_trains_alike(ours, theirs)
    assert tiny.distance(tiny.logits(ours.merge_and_unload()), tiny.logits(theirs)) < 1e-4


@pytest.mark.parametrize(("dense", "layer"), [("int8", "self_attn.q_proj"), (None, "mlp.experts")])
def test_merging_is_refused_before_any_change(dense, layer):
    model = adapted(twins(dense=dense)[0], LoraConfig(target_modules=["q_proj", "down_proj"]))
    before = tiny.logits(model)
    for merge in (model.merge_and_unload, model.merge_adapter, lambda: model.merge_and_unload(safe_merge=True)):
        with pytest.raises(ValueError, match=f"cannot be merged into model.layers.0.{layer}"):
            merge()
    with pytest.raises(ValueError, match="cannot be merged"):
        model.model.model.layers[0].mlp.experts.merge()
    assert torch.equal(tiny.logits(model), before)


def test_sharded_experts_refuse_adapters(tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = mxtile.from_pretrained(tiny.saved("qwen3_moe", tmp_path), "mxfp4", expert_parallel=True)
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts.*expert_parallel"):
            get_peft_model(model, LoraConfig(target_modules="all-linear"))
    finally:
        dist.destroy_process_group()
