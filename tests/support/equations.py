"""docs/model.md in float64 NumPy, token by token, straight from a checkpoint's files.

It shares no code with the product. The golden outputs check it, and it then checks other shapes.
"""

import json

import numpy as np

from support.checkpoints import read_tensors

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softmax(x):
    shares = np.exp(x - x.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def log_softmax(x):
    return np.log(softmax(np.asarray(x, np.float64)))


def _dequantised(tensors):
    for name, values in tensors.items():
        if name.endswith("_packed"):
            codes = np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
            exponents = tensors[name.replace("_packed", "_scale")].astype(int) - 127
            yield name.removesuffix("_packed"), _FP4[codes] * 2.0 ** exponents.repeat(32, axis=1)
        elif not name.endswith("_scale"):
            yield name, values.astype(np.float64)


class Equations:
    def __init__(self, folder):
        top = json.loads((folder / "config.json").read_text())
        self.config = {k: v for k, v in top.get("text_config", top).items() if v is not None}
        self.eps = self.config["rms_norm_eps"]
        self.latent_eps = self.eps if top["model_type"] == "kimi_k31" else 1e-6
        self.tensors = {
            name.removeprefix("language_model.").removeprefix("model.").removesuffix(".weight"): values
            for name, values in _dequantised(read_tensors(folder))
        }

    def __call__(self, ids):
        """Results under the names of the golden files."""
        fields = "hidden", "index_ids", "expert_ids", "final_hidden", "logits"
        return {name: x for name, x in self.points(ids).items() if name.rpartition(".")[2] in fields}

    def points(self, ids, edits=None):
        """The values at hook points, after the functions in `edits`, and each layer's logit `lens`."""
        self.results, self.edits = {}, edits or {}
        running, bank = self.at("embedded", self.tensors["embed_tokens"][ids]), []
        block = self.config.get("attn_res_block_size")
        head = "embed_tokens" if self.config.get("tie_word_embeddings") else "lm_head"
        for index in range(self.config["num_hidden_layers"]):
            at = f"layers.{index}."
            x = self.rms(self.mix([*bank, running], at + "self_attention_res"), at + "input_layernorm")
            if block and index % block == 0:
                bank, running = [*bank, running], 0
            is_kda = index + 1 in self.config["linear_attn_config"]["kda_layers"]
            running = running + (self.kda(x, at + "self_attn.") if is_kda else self.mla(x, at))
            x = self.rms(self.mix([*bank, running], at + "mlp_res"), at + "post_attention_layernorm")
            is_dense = at + "mlp.up_proj" in self.tensors
            running = running + (self.mlp(x, at + "mlp.") if is_dense else self.moe(x, at))
            running = self.at(at + "hidden", running)
            self.at(at + "lens", self.linear(self.final_norm([*bank, running]), head))
        self.at("logits", self.linear(self.at("final_hidden", self.final_norm([*bank, running])), head))
        return self.results

    def final_norm(self, vectors):
        return self.rms(self.mix(vectors, "output_attn_res"), "norm")

    def at(self, name, value):
        self.results[name] = self.edits[name](value) if name in self.edits else value
        return self.results[name]

    def linear(self, x, *names):
        for name in names:
            x = x @ self.tensors[name].T
        return x

    def rms(self, x, name, eps=None):
        return self.tensors[name] * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + (eps or self.eps))

    def mix(self, vectors, name):
        if len(vectors) == 1:
            return vectors[0]
        stack = np.stack(vectors, axis=1)
        scores = self.linear(self.rms(stack, name + "_norm"), name + "_proj")[..., 0]
        return np.einsum("tj,tjd->td", softmax(scores), stack)

    def kda(self, x, at):
        linear = self.config["linear_attn_config"]
        heads, width = linear["num_heads"], linear["head_dim"]

        def convolved(letter):
            taps = self.tensors[f"{at}{letter}_conv1d"][:, 0].T
            padded = np.pad(self.linear(x, f"{at}{letter}_proj"), [(len(taps) - 1, 0), (0, 0)])
            y = sum(tap * padded[j : j + len(x)] for j, tap in enumerate(taps))
            return (y * sigmoid(y)).reshape(-1, heads, width)

        q, k, v = map(convolved, "qkv")
        q, k = (a / np.sqrt(np.sum(a * a, axis=-1, keepdims=True) + 1e-6) for a in (q, k))
        z = (self.linear(x, at + "f_a_proj", at + "f_b_proj") + self.tensors[at + "dt_bias"]).reshape(q.shape)
        rate, bound = np.exp(self.tensors[at + "A_log"].ravel()[:heads, None]), linear.get("gate_lower_bound")
        layer, states = at.removesuffix("self_attn."), []
        decay = np.exp(
            self.at(layer + "log_decay", bound * sigmoid(rate * z) if bound else -rate * np.logaddexp(0, z))
        )
        beta = self.at(layer + "beta", sigmoid(self.linear(x, at + "b_proj")))
        state, out = np.zeros((heads, width, width)), np.zeros_like(v)
        for t in range(len(x)):
            state = decay[t][..., None] * state
            error = v[t] - np.einsum("hkv,hk->hv", state, k[t])
            state = state + np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            out[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(width)
            states.append(state := self.at(f"{layer}kda_state.{t}", state))
        self.at(layer + "kda_state", np.stack(states))
        gates = ["g_proj"] if linear.get("use_full_rank_gate") else ["g_a_proj", "g_b_proj"]
        gate = sigmoid(self.linear(x, *(at + name for name in gates)))
        out = self.at(layer + "head_out", self.rms(out, at + "o_norm") * gate.reshape(out.shape))
        return self.linear(out.reshape(gate.shape), at + "o_proj")

    def mla(self, x, layer):
        at, config = layer + "self_attn.", self.config
        by_head, own = (len(x), config["num_attention_heads"], -1), config["qk_nope_head_dim"]
        if "q_lora_rank" in config:
            query_latent = self.rms(self.linear(x, at + "q_a_proj"), at + "q_a_layernorm", self.latent_eps)
            q = self.linear(query_latent, at + "q_b_proj").reshape(by_head)
        else:
            q = self.linear(x, at + "q_proj").reshape(by_head)
        latent, shared = np.split(self.linear(x, at + "kv_a_proj_with_mqa"), [config["kv_lora_rank"]], axis=1)
        both = self.linear(self.rms(latent, at + "kv_a_layernorm", self.latent_eps), at + "kv_b_proj")
        k, v = np.split(both.reshape(by_head), [own], axis=-1)
        scores = np.einsum("thd,shd->hts", q[..., :own], k) + np.einsum("thd,sd->hts", q[..., own:], shared)
        visible = np.tri(len(x), dtype=bool)
        if at + "indexer.wk" in self.tensors:
            ids = self.at(layer + "index_ids", self.select(x, query_latent, at + "indexer."))
            visible = (ids[..., None] == np.arange(len(x))).any(axis=1)
        shares = softmax(np.where(visible, scores / np.sqrt(q.shape[-1]), -np.inf))
        self.at(layer + "attention_weights", shares.swapaxes(0, 1))
        out = np.einsum("hts,shd->thd", shares, v).reshape(len(x), -1)
        if config.get("mla_use_output_gate"):
            out = out * sigmoid(self.linear(x, at + "g_proj"))
        return self.linear(
            self.at(layer + "head_out", out.reshape(by_head)).reshape(out.shape), at + "o_proj"
        )

    def select(self, x, query_latent, at):
        key = self.linear(x, at + "wk")
        key = self.rms(key - key.mean(axis=1, keepdims=True), at + "k_norm", 1e-5)
        key = key + self.tensors[at + "k_norm.bias"]
        q = self.linear(query_latent, at + "wq_b").reshape(len(x), -1, key.shape[1])
        scores = np.einsum("tj,tjs->ts", self.linear(x, at + "weights_proj"), np.maximum(0, q @ key.T))
        scaled = np.where(np.tri(len(x)), scores / np.sqrt(q[0].size), -np.inf)
        self.at(at.replace("self_attn.indexer.", "index_scores"), scaled)
        ids = np.full((len(x), self.config["dsa_config"]["index_topk"]), -1)
        for t in range(len(x)):
            best = np.argsort(-scores[t, : t + 1], kind="stable")[: ids.shape[1]]
            ids[t, : len(best)] = np.sort(best)
        return ids

    def mlp(self, x, at, names=("gate_proj", "up_proj", "down_proj")):
        def capped(values, key):
            cap = self.config.get(key) if self.config["hidden_act"] == "situ" else None
            return cap * np.tanh(values / cap) if cap else values

        a, b = self.linear(x, at + names[0]), self.linear(x, at + names[1])
        hidden = capped(a, "activation_situ_beta") * sigmoid(a) * capped(b, "activation_situ_linear_beta")
        return self.linear(hidden, at + names[2])

    def moe(self, x, layer):
        at, config = layer + "block_sparse_moe.", self.config
        scores = sigmoid(self.at(layer + "router_logits", self.linear(x, at + "gate")))
        preference = scores + self.tensors[at + "gate.e_score_correction_bias"]
        ids = np.sort(np.argsort(-preference, axis=1)[:, : config["num_experts_per_token"]], axis=1)
        ids = self.at(layer + "expert_ids", ids)
        shares = np.take_along_axis(scores, ids, axis=1)
        if config.get("moe_renormalize", True):
            shares = shares / shares.sum(axis=1, keepdims=True)
        is_latent = "routed_expert_hidden_size" in config
        z = self.linear(x, at + "routed_expert_down_proj") if is_latent else x
        out = np.zeros_like(z)
        for (t, pick), expert in np.ndenumerate(ids):
            answer = self.mlp(z[t], f"{at}experts.{expert}.", ("w1", "w3", "w2"))
            out[t] += config["routed_scaling_factor"] * shares[t, pick] * answer
        if is_latent:
            out = self.rms(out, at + "routed_expert_norm") if config.get("latent_moe_use_norm") else out
            out = self.linear(out, at + "routed_expert_up_proj")
        return out + self.mlp(x, at + "shared_experts.") if config["num_shared_experts"] else out
