"""Tiny checkpoints with an MTP layer, and a way to see the logits that the engine's draft computes."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import hla_jax
from hla_jax.engine.speculation import backoff
from hla_jax.families import mtp
from hla_jax.layers.mtp import Mtp

from support.checkpoints import ROOT, copy_of, editing_json, editing_tensors
from support.family_cases import PEER_FOLDER

MTP_FOLDER = ROOT / "tests/golden/mtp"
PROMPT_TOKENS, ANCHORS, STEPS = 37, 24, 4
GLM_LAYER, GLM_MTP = "model.language_model.layers.1.", "model.language_model.layers.4."
_SHARED = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
CASES = {  # a committed checkpoint, and what its config gains
    "qwen3.5": ("qwen3.5", {"mtp_num_hidden_layers": 1}),
    "qwen3.5-moe": ("qwen3.5-moe", {"mtp_num_hidden_layers": 1}),
    "glm": ("glm", _SHARED),
    "glm-selecting-again": ("glm", _SHARED | {"index_share_for_mtp_iteration": False}),
    "glm-fp8": ("glm-fp8", _SHARED),
}
_QWEN = "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
_GLM = tuple(GLM_MTP + module for module in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))


def with_mtp(case, parent):
    """Copies a checkpoint, and adds an MTP layer. Its decoder has the values of layer 1 in reverse order."""
    name, settings = CASES[case]
    folder, is_glm = copy_of(PEER_FOLDER / name, parent), name.startswith("glm")
    with editing_json(folder / "config.json") as config:
        config.get("text_config", config).update(settings)
        if is_glm and "quantization_config" in config:
            config["quantization_config"]["modules_to_not_convert"].append(_GLM[0])
    old, new = (GLM_LAYER, GLM_MTP) if is_glm else ("model.layers.1.", "mtp.layers.0.")
    (projection, *norms), rng = _GLM if is_glm else _QWEN, np.random.RandomState(0)
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith(old) and ".hc_" not in key]:
            tensors[key.replace(old, new)] = np.flip(tensors[key]).copy()
        drawn = {projection: rng.randn(32, 64) / 8, **{norm: 0.8 + 0.2 * rng.randn(32) for norm in norms}}
        tensors |= {f"{module}.weight": values.astype(ml_dtypes.bfloat16) for module, values in drawn.items()}
    return folder


def expected(case):
    """The target's greedy text, and the draft's logits `[anchor, step, vocab]` when it follows that text."""
    with np.load(MTP_FOLDER / f"{case}.npz") as stored:
        return stored["ids"].tolist(), stored["logits"]


_seen = []


def _record(nth, sequences, logits):
    live = np.diff(sequences.boundaries) > 0
    anchors = np.asarray(sequences.past)[live].tolist()
    _seen.extend((anchor, nth, row) for anchor, row in zip(anchors, np.asarray(logits)[live], strict=True))


@functools.cache  # a new class would be compiled again
def _scripted(ids, points):
    class Scripted(Mtp):
        """Follows the text in place of its own choices, and then spoils the draft at a varying place."""

        hook_points = points

        def propose(self, last, anchors, caches, batch, target, choose, count):
            sequences = batch.all_sequences

            def follow(logits, nth):
                jax.debug.callback(functools.partial(_record, nth), sequences, logits)
                return jnp.take(jnp.array(ids), sequences.past + nth + 1, mode="clip")

            caches, tokens = super().propose(last, anchors, caches, batch, target, follow, count)
            is_wrong = jnp.arange(count) == (sequences.past % (STEPS + 2))[:, None]
            return caches, jnp.where(is_wrong, (tokens + 1) % 64, tokens)

    return Scripted


def drafted_logits(folder, ids, monkeypatch, points=Mtp.hook_points, engine=None, **options):
    """Continues three starts of the text at once. Gives the model, and each (anchor, step, logits)."""
    monkeypatch.setattr(mtp, "Mtp", _scripted(tuple(ids), points))
    monkeypatch.setattr(backoff, "LEAST_CHANCE", 0)
    settings = {"page_size": 16, "step_tokens": 16, "max_sequences": 4, "device_tokens": 512} | (engine or {})
    llm = hla_jax.load(
        folder, engine=hla_jax.EngineConfig(**settings), draft="mtp", draft_tokens=STEPS, **options
    )
    _seen.clear()
    starts, count = [PROMPT_TOKENS + more for more in (0, 1, 3)], ANCHORS - 3
    made = llm.generate([ids[:start] for start in starts], max_new_tokens=count, ignore_eos=True)
    assert [each.tokens for each in made] == [ids[start : start + count] for start in starts]
    jax.effects_barrier()
    return llm, [(anchor - PROMPT_TOKENS, nth, logits) for anchor, nth, logits in _seen]
