"""The places where the forward pass can be extended and observed: weight formats, hooks and dispatch."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hla_jax
import pallas_kernels as pk
from hla_jax.cache.size import CacheSize
from hla_jax.engine.requests import Logits
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hooks import Recorder, no_hooks
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import WeightFormat, named_weights
from hla_jax.prompts.inputs import Tokens
from hla_jax.tools.bench.decoding import create_engine
from hla_jax.tools.demo.batch import TowerBatch

from support.checkpoints import load_small, random_ids, within
from support.operators import needs_native

IDS = np.array([random_ids(0, 40)])


class LowRank(WeightFormat, nnx.Module):
    """`matrix + up @ down`, which is never formed."""

    fusable = False

    def __init__(self, matrix, rng):
        self.matrix, (outputs, inputs) = matrix, matrix.shape
        self.down = nnx.Param(jnp.float32(rng.standard_normal((2, inputs)) / inputs**0.5))
        self.up = nnx.Param(jnp.float32(rng.standard_normal((outputs, 2)) / 4))

    def multiply(self, x, matmul):
        return matmul(x, self.matrix[...]) + matmul(matmul(x, self.down[...]), self.up[...])


@pytest.mark.slow
def test_an_adapter_attaches_to_every_matrix_through_one_method(demo_folder, demo):
    llm = load_small(demo_folder, layers="0:4")
    adapted, merged = llm.model, load_small(demo_folder, layers="0:4").model
    before, rng, paths = merged(IDS), np.random.default_rng(0), []
    for path, weight in list(named_weights(merged, whole=True)):
        *parents, name = path.split(".")
        if path.startswith(("layers", "head")) and len(weight.shape) == 2 and name != "decay_bias":
            owner = adapted
            for parent in parents:
                owner = owner[int(parent)] if parent.isdigit() else getattr(owner, parent)
            setattr(owner, name, adapter := LowRank(getattr(owner, name), rng))
            weight.set_value(weight[...].astype(jnp.float32) + adapter.up[...] @ adapter.down[...])
            paths.append(path)
    assert {"layers.3.mixer.indexer.query", "layers.0.feed_forward.down", "head"} <= set(paths)
    assert np.abs(merged(IDS) - before).max() > 1
    within(adapted(IDS), merged(IDS))

    options = dataclasses.replace(llm.engine.config, step_tokens=16)
    request = Logits(Tokens(IDS[0].tolist()), adapted.config.vocab_size)
    for _ in create_engine(adapted, options).steps([request]):
        pass
    within(request.logits, merged(IDS)[0])
    with pytest.raises(hla_jax.ConfigError, match="structure has changed"):
        llm.logits(IDS[0])  # its engine was built before


def test_training_multiplies_through_the_adapter():
    rng = np.random.default_rng(0)
    x, matrix, bias = (jnp.float32(rng.standard_normal(shape)) for shape in [(3, 8), (5, 8), 5])
    adapter, batch = LowRank(nnx.Param(matrix), rng), TowerBatch.of_rows(3, "reference", "float32")
    expected = x @ (matrix + adapter.up[...] @ adapter.down[...]).T + bias
    within(batch.linear(x, adapter, bias=nnx.Param(bias)), expected)


def test_a_layer_can_be_called_and_an_unused_hook_point_adds_nothing(demo):
    model, tokens, trace = demo.model, IDS.shape[1], demo.trace(IDS[0])

    def first_layer(hooks):
        layer, batch = model.layers[0], ForwardBatch(pk.Sequences.whole(1, tokens), model.backend, "float32")
        cache = jax.tree.map(jnp.zeros_like, layer.mixer.describe_cache(CacheSize(1, 1, tokens, "float32")))
        stream = ResidualStream(model.output_port.start(jnp.asarray(trace.embedded), model.config.depth), 0)
        return layer(stream, cache, batch, hooks)

    @jax.jit
    def recorded():
        first_layer(recorder := Recorder())
        return {
            name: recorder.computed[name] for name in ("attn_in", "attn_out", "ffn_in", "ffn_out", "hidden")
        }

    values = recorded()
    chex.assert_trees_all_close(values, {name: getattr(trace.layers[0], name) for name in values}, atol=1e-5)
    with_hooks, without = (
        jax.make_jaxpr(lambda h=hooks: first_layer(h))() for hooks in (Recorder(), no_hooks)
    )
    assert str(with_hooks) == str(without)


@needs_native
def test_backends_reports_where_each_operator_went(demo_folder, monkeypatch):
    everywhere = dict.fromkeys(["attention", "kda", "matmul", "residual", "select"], "native")
    assert load_small(demo_folder, "native").backends == everywhere

    gated_kda = pk.gated_kda
    monkeypatch.setattr(
        pk, "gated_kda", lambda *arrays, **options: gated_kda(*arrays, **options | {"backend": "xla"})
    )
    llm = load_small(demo_folder, "native", max_sequences=11)  # a size that no other test has traced
    assert llm.backends == everywhere | {"kda": "xla"}
