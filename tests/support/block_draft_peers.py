"""Has `speculators` and `dflash` save the tiny block drafts of `block_drafts.CASES`, and run them.

`python -m support.block_draft_peers`, run in tests/, writes the committed cases again.
"""

import json
import shutil
from unittest import mock

import dflash.model
import numpy as np
import torch
import transformers
from speculators import DSparkDraftModel, DSparkSpeculatorConfig, SpeculatorsConfig, VerifierConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

from support.block_drafts import CASES, DRAFTS, GOLDEN, KIMI
from support.checkpoints import golden, random_ids, read_tensors
from support.peers import _scrambled

_PROMPT, _TEXT, _MASK = 24, 34, 7


def _kimi_text(case):
    """Takes the taps and the anchors from the stored outputs of Moonshot's code."""
    folder, outputs = golden()
    tensors = {name.split("model.")[-1]: x.astype(np.float64) for name, x in read_tensors(folder).items()}
    config = json.loads((folder / "config.json").read_text())["text_config"]
    ids, embedding = outputs["input_ids"][:_TEXT], tensors["embed_tokens.weight"]
    sums = [outputs[f"layers.{layer}.hidden"][:_TEXT] for layer in range(config["num_hidden_layers"])]

    def mix_after(layer):
        """Moonshot's code does not show this value, so it is worked out from the sums that it does show."""
        size, name = config["attn_res_block_size"], f"layers.{layer + 1}.self_attention_res"
        bank = np.stack([embedding[ids], *sums[size - 1 : layer : size], sums[layer]])
        keys = bank / np.sqrt((bank**2).mean(-1, keepdims=True) + config["rms_norm_eps"])
        shares = np.exp(keys * tensors[f"{name}_norm.weight"] @ tensors[f"{name}_proj.weight"].T)
        return (shares / shares.sum(0) * bank).sum(0)

    tap = mix_after if case.settings["aux_hidden_stream"] == "attn_res" else sums.__getitem__
    text = ids, np.stack([tap(layer) for layer in case.taps]), outputs["logits"][:_TEXT].argmax(-1)
    return *text, [1, 5, 16, 33], embedding, tensors["lm_head.weight"], len(sums)


def _transformers_text(case):
    """Continues a random prompt greedily, so that the text is what an engine would generate."""
    folder = GOLDEN / case.target
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32).eval()
    layers, seen = getattr(model.model, "language_model", model.model).layers, {}
    for number, layer in enumerate(layers):
        layer.register_forward_hook(lambda *call, n=number: seen.__setitem__(n, call[2]))
    ids = random_ids(0, _PROMPT, 90)
    while len(chosen := model(torch.tensor([ids])).logits[0].argmax(-1)) < _TEXT:
        ids.append(int(chosen[-1]))
    outputs = (seen[n][0] if isinstance(seen[n], tuple) else seen[n] for n in case.taps)
    text = np.array(ids), np.stack([each[0].numpy() for each in outputs]), chosen.numpy()
    matrices = model.get_input_embeddings().weight.numpy(), model.lm_head.weight.numpy()
    return *text, [1, 5, 16, *range(_PROMPT, _TEXT)], *matrices, len(layers)


def _layer_config(case, vocab_size, width, **more):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 24}
    return transformers.Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=width,
        num_hidden_layers=len(case.layer["layer_types"]),
        max_position_embeddings=64,
        rms_norm_eps=1e-5,
        use_sliding_window="sliding_window" in case.layer,
        **sizes | json.loads(json.dumps(case.layer)) | more,
    )


def _saved(model, folder):
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(_scrambled(name, tuple(tensor.shape), rng)).bfloat16())
    # Casting the model itself would round RoPE's frequencies too.
    model.save_pretrained(folder, state_dict={name: x.bfloat16() for name, x in model.state_dict().items()})
    for file in folder.glob("*.py"):  # `speculators` copies its own source there
        file.unlink()
    return model.eval()


def _dflash(case, folder, embedding, head, depth):
    own = {"target_layer_ids": list(case.taps), "mask_token_id": _MASK}
    config = _layer_config(case, *head.shape, dflash_config=own, num_target_layers=depth, **case.settings)
    model = _saved(dflash.model.DFlashDraftModel(config), folder)

    def block_logits(ids, taps, anchor):
        block = embedding[torch.tensor([[anchor, *[_MASK] * (model.block_size - 1)]])]
        positions = torch.arange(len(ids) + model.block_size)[None]
        hidden = model(positions, noise_embedding=block, target_hidden=taps[None])
        return model.compute_logits(hidden[0, 1:], lambda x: x @ head.T)

    return block_logits


def _with_serving_window(model):
    """In training, `speculators` gives all rows of a block the anchor's window and one more position.

    Servers count each row's window from the row itself. So this takes the mask from `dflash`.
    """

    def mask(*, total_seq_len, anchor_positions, sliding_window, sliding_window_non_causal, **_):
        anchor, rows = int(anchor_positions[0]), model.block_size
        options = {"is_causal": not sliding_window_non_causal, "sliding_window": sliding_window}
        seen = dflash.model._attention_mask(torch.empty(rows, 1), torch.empty(anchor + rows, 1), **options)
        later = torch.zeros(1, 1, rows, total_seq_len - anchor, dtype=torch.bool)
        return torch.where(torch.cat([seen[..., :anchor], later, seen[..., anchor:]], -1), 0, -torch.inf)

    model._create_attention_mask = mask


def _speculators(case, folder, embedding, head, depth):
    layer = _layer_config(case, *head.shape)
    layer._attn_implementation = "eager"
    config = DSparkSpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=len(head),
        block_size=4,
        markov_rank=8,
        mask_token_id=_MASK,
        aux_hidden_state_layer_ids=[number + 1 for number in case.taps],
        speculators_config=SpeculatorsConfig(
            algorithm="dspark",
            proposal_methods=[GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **case.settings,
    )
    model = _saved(DSparkDraftModel(config), folder)
    model.embed_tokens.weight.copy_(embedding)
    model.lm_head.weight.copy_(head)
    if case.layer.get("sliding_window", np.inf) < _TEXT:
        _with_serving_window(model)

    def block_logits(ids, taps, anchor):
        """Its forward pass is for training, so it runs once for each token, on the tokens chosen so far."""
        rows, first = model.block_size, 0 if config.sample_from_anchor else 1
        text = torch.tensor([[*ids, anchor, *[0] * rows]])
        taps = torch.nn.functional.pad(taps, (0, 0, 0, rows + 1))[None]
        is_anchor, unused = torch.arange(text.shape[1])[None] == len(ids), taps[..., : head.shape[1]]
        for nth in range(rows - first):
            with mock.patch("speculators.models.dspark.core.compute_metrics", return_value=(0, 0)) as loss:
                model(taps, text, is_anchor, unused, torch.zeros_like(text), max_anchors=1)
            logits = loss.call_args.args[0][0, first:]
            text[0, len(ids) + 1 + nth] = logits[nth].argmax()
        return logits

    return block_logits


@torch.no_grad()
def write_case(case, folder):
    ids, taps, chosen, positions, *matrices, depth = (
        _kimi_text if case.target == KIMI else _transformers_text
    )(case)
    build = {"dflash": _dflash, "speculators": _speculators}[case.package]
    block_logits = build(case, folder, *(torch.tensor(x, dtype=torch.float32) for x in matrices), depth)
    taps = taps.astype(np.float32)
    joined = torch.from_numpy(np.concatenate(taps if taps.ndim == 3 else taps.mean(2), axis=-1))
    anchors = chosen[np.array(positions) - 1]
    logits = [block_logits(ids[:n], joined[:n], int(x)) for n, x in zip(positions, anchors, strict=True)]
    arrays = {"ids": ids, "taps": taps, "positions": positions, "anchors": anchors}
    np.savez_compressed(folder / "expected.npz", **arrays, logits=torch.stack(logits).numpy())


if __name__ == "__main__":
    for name, each in CASES.items():
        shutil.rmtree(DRAFTS / name, ignore_errors=True)
        write_case(each, DRAFTS / name)
