"""What `transformers` computes for the MTP layers of support/mtp.py.

`python -m support.mtp_peers`, run in tests/, writes the committed outputs again.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpModel

from support import family_cases
from support.checkpoints import copy_of, editing_tensors, random_ids, read_tensors
from support.mtp import ANCHORS, CASES, GLM_LAYER, GLM_MTP, MTP_FOLDER, PROMPT_TOKENS, STEPS, with_mtp


def _load(case, folder):
    model_class = getattr(transformers, family_cases.CASES[CASES[case][0]].model_class)
    return model_class.from_pretrained(folder, dtype=torch.float32).float().eval()


def _qwen_layer(model):
    """`MtpModel` reads the tensors from the checkpoint itself, and gives row t the position t + 1."""
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    # It takes the class of its norms from the last layer, which in the released models is attention.
    del model.get_decoder().layers[2:]
    draft = MtpModel.from_pretrained(model).eval()

    def layer(hidden, ids, observed):
        return draft.forward_layer(0, hidden, torch.arange(1, ids.shape[1] + 1)[None], None, input_ids=ids)

    return layer


def _glm_layer(case, model, folder):
    """`transformers` skips the MTP layer, so it loads a copy of the model that has it in layer 1's place."""
    with editing_tensors(moved := copy_of(folder, folder.parent / "moved")) as tensors:
        own = {key.replace(GLM_MTP, GLM_LAYER): tensors.pop(key) for key in list(tensors) if GLM_MTP in key}
        tensors |= {key: values for key, values in own.items() if key in tensors}
    block, stored = _load(case, moved).get_decoder().layers[1], read_tensors(folder)

    def tensor(module):
        return torch.from_numpy(stored[f"{GLM_MTP}{module}.weight"].astype(np.float32))

    def norm(module, x):
        return torch.func.functional_call(block.input_layernorm, {"weight": tensor(module)}, x)

    def layer(hidden, ids, observed):
        def reuse(module, inputs, selected):
            selected[:, observed:] = selected[:, observed - 1 : observed]

        embedded = model.get_input_embeddings()(ids)
        z = torch.cat([norm("enorm", embedded), norm("hnorm", hidden)], -1) @ tensor("eh_proj").T
        mask = transformers.masking_utils.create_compression_mask(block.self_attn.config, z, None, None)
        with block.self_attn.indexer.register_forward_hook(reuse) as hook:
            if not CASES[case][1]["index_share_for_mtp_iteration"]:
                hook.remove()
            z = z + block.self_attn(block.input_layernorm(z), mask)[0]
        return norm("shared_head.norm", z + block.mlp(block.post_attention_layernorm(z)))

    return layer


@torch.no_grad()
def expected_outputs(case, folder):
    """Every step computes all its rows again, so that no cache is involved."""
    model, ids = _load(case, folder), torch.tensor([random_ids(3, PROMPT_TOKENS, family_cases.IMAGE_ID)])
    for _ in range(ANCHORS + STEPS):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    states = model.get_decoder()(ids).last_hidden_state
    layer = _glm_layer(case, model, folder) if case.startswith("glm") else _qwen_layer(model)
    logits = torch.empty(ANCHORS, STEPS, model.lm_head.out_features)
    for anchor in range(PROMPT_TOKENS, PROMPT_TOKENS + ANCHORS):
        hidden = states[:, :anchor]
        for step in range(STEPS):
            out = layer(hidden, ids[:, 1 : anchor + step + 1], anchor)[:, -1:]
            logits[anchor - PROMPT_TOKENS, step], hidden = (
                model.lm_head(out)[0, 0],
                torch.cat([hidden, out], 1),
            )
    return {"ids": ids[0].numpy(), "logits": logits.numpy()}


if __name__ == "__main__":
    MTP_FOLDER.mkdir(exist_ok=True)
    for name in CASES:
        with tempfile.TemporaryDirectory() as parent:
            np.savez_compressed(
                MTP_FOLDER / f"{name}.npz", **expected_outputs(name, with_mtp(name, Path(parent)))
            )
