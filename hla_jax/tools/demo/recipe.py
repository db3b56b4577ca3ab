"""The sizes of the demo model and of its draft, and the stages of their training."""

from typing import Any, NamedTuple

from hla_jax.families.presets import tiny_config

IMAGE_SETTINGS = {"patch_limit_on_one_side": 6}  # so an image has at most 36 pixels a side, and 9 tokens
MAX_PATCHES = 36
BLOCK_TOKENS = 64

# The tasks of one batch.
_PLAIN = ("key",) * 5 + ("lookup",) * 7 + ("image",) * 4
_ALL = (
    ("key",) * 6 + ("lookup",) * 4 + ("key in chat", "key or none in chat", *("image", "image in chat") * 2)
)


class Stage(NamedTuple):
    name: str
    steps: int
    tasks: tuple[str, ...]
    tokens: int
    rate: float
    last: bool = False  # start from weights rounded as stored; distil the guided heads into the indexer
    blocks: bool = False  # also train the indexer to rank the answer's block first by its summary

    def trains(self, path: str) -> bool:
        if path.startswith(("vision.", "probe")):
            return self.name.startswith("tower")
        return self.name == "sparse" or self.name.startswith("indexer" if ".indexer." in path else "dense")

    @property
    def answer_rows(self) -> int:
        return min(64, self.tokens // 4)


STAGES = (
    Stage("tower", 4000, ("image",) * 64, 0, 3e-3),
    Stage("dense, short", 1000, _PLAIN, 128, 5e-3),
    Stage("dense", 1500, _ALL, 256, 3e-3),
    Stage("indexer", 500, _ALL, 512, 1e-2),
    Stage("sparse", 1000, _ALL, 512, 1e-3),
    # In a long text, what the unguided heads attend to would crowd the key out of the top-k.
    Stage("indexer, again", 500, _ALL, 1024, 5e-3, last=True),
    Stage("indexer, for blocks", 500, _ALL, 1024, 1e-2, last=True, blocks=True),
)
_DRAFTED = (
    ("key",) * 3 + ("lookup",) * 7 + ("key in chat", "key or none in chat", *("image", "image in chat") * 2)
)
DRAFT_STAGE = Stage("draft", 3000, _DRAFTED, 256, 6e-3)


def demo_config(quantised: bool = True) -> dict[str, Any]:
    """Attention is the last layer, so training needs it only at answer positions."""
    config = tiny_config(layers=3)
    text = config["text_config"]
    text |= {
        "hidden_size": 64,
        "attn_res_block_size": 2,
        "qk_rope_head_dim": 16,
        "intermediate_size": 128,
        "routed_expert_hidden_size": 32,
        "num_experts": 4,
    }
    text["dsa_config"] |= {"index_topk": 32, "index_num_heads": 2}
    config["vision_config"] |= {"patch_size": 6, "init_pos_emb_height": 6, "init_pos_emb_width": 6}
    config["vision_config"] |= {"vt_hidden_size": 48, "qkv_hidden_size": 48, "vt_intermediate_size": 96}
    if not quantised:
        del text["quantization_config"]
    return config


def draft_config() -> dict[str, Any]:
    """A DSpark draft like K3.1 Pro's, in the layout of `speculators`. It taps the demo's two KDA layers."""
    target, block_size = demo_config()["text_config"], 7
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": block_size}],
            "verifier": {"architectures": target["architectures"], "name_or_path": None},
        },
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": [1, 2],
        "aux_hidden_stream": "prefix",
        "block_size": block_size,
        "mask_token_id": 256,  # [BOS], which the demo's prompts lack
        "draft_vocab_size": target["vocab_size"],
        "sample_from_anchor": True,
        "markov_rank": 16,
        "enable_confidence_head": True,
        "transformer_layer_config": {
            "model_type": "qwen3",
            "vocab_size": target["vocab_size"],
            "hidden_size": target["hidden_size"],
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "layer_types": ["sliding_attention"] * 2,
            "use_sliding_window": True,
            "sliding_window": DRAFT_STAGE.tokens,
        },
    }
