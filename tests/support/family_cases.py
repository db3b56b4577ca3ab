"""Tiny configs of the families that `transformers` has, and the comparison with its outputs."""

from dataclasses import dataclass, field

import numpy as np

from support.checkpoints import ROOT, changed, within

PEER_FOLDER = ROOT / "tests/golden/transformers"
VOCAB_SIZE, IMAGE_ID, GREEDY_TOKENS = 96, 90, 10


@dataclass(frozen=True)
class Case:
    model_class: str
    config: dict
    images: dict | None = None
    """Settings of the image processor."""
    fp8_block: tuple[int, int] | None = None
    saving: dict = field(default_factory=dict)
    tokens: int = 70
    seed: int = 0


_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
GLM = {
    "text_config": _SMALL
    | {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
        "indexer_types": ["full", "full", "shared", "full"],
        "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "linear_conv_kernel_dim": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 12,
        "index_n_heads": 16,  # with few, scores tie at 0, and torch.topk breaks ties in no fixed way
        "index_head_dim": 8,
        "index_topk": 12,
        "index_kpool": 4,
        "moe_intermediate_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "swiglu_limit": 0.8,
    },
    "vision_config": {
        "depth": 2,
        "hidden_size": 16,
        "num_heads": 2,
        "patch_size": 6,
        "intermediate_size": 24,
        "out_hidden_size": 32,
        "projection_intermediate_size": 40,
        "swiglu_limit": 0.7,
    },
    "image_token_id": IMAGE_ID,
}
_GLM_IMAGES = {"patch_size": 6, "min_image_tokens": 4, "max_image_tokens": 30}
QWEN = _SMALL | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
LLAMA = _SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
TINY_KIMI_LINEAR = {  # changes to `kimi_linear_cut`
    "dtype": "float32",
    "vocab_size": 300,
    "bos_token_id": 296,
    "eos_token_id": 298,
    "pad_token_id": 299,
    "hidden_size": 72,
    "intermediate_size": 100,
    "moe_intermediate_size": 24,
    "num_experts": 12,
    "num_experts_per_token": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "linear_attn_config.num_heads": 3,
    "linear_attn_config.head_dim": 16,
}
_TRAINED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
_GLM, _QWEN = "Glm5NextForConditionalGeneration", "Qwen3_5ForCausalLM"


def _glm(**text):
    return changed(GLM, {f"text_config.{key}": value for key, value in text.items()})


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, **_TRAINED, **settings}}


_WIDE = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "q_lora_rank": 128}
CASES = {
    "glm": Case(_GLM, GLM, _GLM_IMAGES),
    "glm-fp8": Case(_GLM, GLM, _GLM_IMAGES, fp8_block=(8, 16), seed=1),
    "qwen3.5": Case(_QWEN, QWEN | {"tie_word_embeddings": True}),
    "qwen3.5-moe": Case("Qwen3_5MoeForCausalLM", QWEN | _EXPERTS),
    "llama": Case("LlamaForCausalLM", LLAMA | _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "glm-fp8-released-blocks": Case(
        _GLM, changed(_glm(**_WIDE), {"vision_config.out_hidden_size": 256}), fp8_block=(128, 128)
    ),
    "glm-softplus-odd-sizes": Case(
        _GLM,
        _glm(linear_lower_bound=None, hc_mult=3, hc_sinkhorn_iters=2, index_kpool=3, norm_topk_prob=False),
    ),
    "glm-renamed": Case(_GLM, GLM, saving={"save_original_format": False}),
    "glm-no-pooling": Case(_GLM, _glm(index_kpool=1, indexer_types=4 * ["full"], n_group=1, topk_group=1)),
    "qwen3.5-with-tower": Case(
        "Qwen3_5ForConditionalGeneration", {"text_config": QWEN | _rope("yarn"), "vision_config": _QWEN_TOWER}
    ),
    "qwen3.5-moe-stacked": Case(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN | _EXPERTS | {"attention_bias": True}, "vision_config": _QWEN_TOWER},
        saving={"save_original_format": False},
    ),
    "qwen3.5-moe-fp8": Case("Qwen3_5MoeForCausalLM", QWEN | _EXPERTS, fp8_block=(16, 16)),
    "llama-biases": Case(
        "LlamaForCausalLM", LLAMA | _rope("linear") | {"attention_bias": True, "mlp_bias": True}
    ),
    "mistral": Case("MistralForCausalLM", LLAMA | {"sliding_window": 100}),
    "qwen2": Case("Qwen2ForCausalLM", LLAMA | _rope("yarn")),
    "qwen3": Case("Qwen3ForCausalLM", LLAMA),
}
COMMITTED = list(CASES)[:5]


def committed(name):
    return PEER_FOLDER / name, dict(np.load(PEER_FOLDER / name / "expected.npz"))


def case_images():
    """One that is scaled down, and one with transparency that is scaled up."""
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=shape, dtype=np.uint8) for shape in ((70, 131, 3), (9, 13, 4))]


def _check_decoding(llm, prompt, images, logits, greedy_logits):
    within(llm.logits(prompt, images), logits)
    made = llm.generate(prompt, images, max_new_tokens=GREEDY_TOKENS, logprobs=20, ignore_eos=True)
    assert made.tokens == greedy_logits.argmax(axis=1).tolist()
    logprobs = greedy_logits - np.logaddexp.reduce(greedy_logits, axis=1, keepdims=True)
    for likeliest, expected in zip(made.top_logprobs, logprobs, strict=True):
        within(list(likeliest.values()), expected[list(likeliest)])


def check_against(llm, expected):
    _check_decoding(llm, expected["input_ids"], (), expected["logits"], expected["greedy_logits"])
    if "image_features" in expected:
        within(np.concatenate(list(map(llm.image_features, case_images()))), expected["image_features"], 2e-5)
        outputs = expected["image_logits"], expected["image_greedy_logits"]
        _check_decoding(llm, expected["image_input_ids"], case_images(), *outputs)
