"""The chunked cross-entropy and the indexer's loss, against their plain definitions."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src.core import jaxprs_in_params

from hla_jax import training
from hla_jax.layers.weights import named_weights
from hla_jax.training import chunked_loss, distillation

from support.checkpoints import load_small, random_ids, within
from support.family_cases import PEER_FOLDER
from support.training import ROWS, VOCAB_SIZE, hybrid, plain


def test_cross_entropy_and_its_gradients_are_optaxs(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_MOST_ROWS", 8)
    model, rng = plain().model, np.random.default_rng(0)
    hidden, targets = rng.normal(size=(2, 19, 16)).astype(np.float32), rng.integers(VOCAB_SIZE, size=(2, 19))
    weights = rng.random((2, 19), np.float32) * (rng.random((2, 19)) < 0.6)

    def chunked(model, hidden):
        return training.cross_entropy(model, hidden, np.where(weights > 0, targets, -100), weights)

    def whole(model, hidden):
        logits = jnp.matmul(hidden, model.head.get_value().T, precision="highest")
        return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, targets)).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(model, hidden) for f in (chunked, whole))
    jax.tree.map(lambda *pair: within(*pair, 2e-5), found, expected)
    within(jax.jit(chunked)(model, hidden), expected[0], 2e-5)


def test_cross_entropy_never_holds_all_logits():
    model, tokens = plain().model, 1 << 15
    targets, weights = np.zeros(tokens, np.int32), np.ones(tokens, np.float32)
    gradients = jax.grad(training.cross_entropy, (0, 1))
    text = str(jax.make_jaxpr(gradients)(model, np.zeros((tokens, 16), np.float32), targets, weights))
    assert f"f32[512,{VOCAB_SIZE}]" in text
    assert f"{tokens},{VOCAB_SIZE}]" not in text and f",512,{VOCAB_SIZE}]" not in text


def captured(llm, names):
    """The engine's values for each row as a prompt of its own."""
    return [[seen[name] for name in names] for seen in (llm.capture(row, names) for row in ROWS)]


def plain_divergence(llm, targets):
    """`targets` has each row's selection, and the attention weights of the layers that read it."""
    config, total = llm.config.layers[1].mixer.indexer, 0.0
    group, own = config.tokens_per_key, [f"layers.1.index_{x}" for x in ("queries", "weights", "keys")]
    for (q, w, keys), (selected, *layers) in zip(captured(llm, own), targets, strict=True):
        attended = sum(each.mean(axis=1, dtype=float) for each in layers)
        for at, picks in enumerate(selected):
            if ends := [each for each in picks if each >= 0 and (each + 1) % group == 0]:
                p = np.array([attended[at, end + 1 - group : end + 1].sum() for end in ends])
                scores = (
                    w[at] @ np.maximum(q[at] @ keys[ends].T, 0) / np.sqrt(config.heads * config.head_width)
                )
                total += (p / p.sum() * (np.log(p / p.sum()) - scores + np.logaddexp.reduce(scores))).sum()
    return total / sum(map(len, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["own", "glm"])
def test_the_indexers_loss_is_the_divergence_from_attention_and_trains_nothing_else(family, monkeypatch):
    monkeypatch.setattr(distillation, "_VALUES_HELD", 4000)  # several chunks
    glm = PEER_FOLDER / "glm"  # it pools keys, and its layer 2 reuses the selection
    llm, readers = (hybrid(), [1]) if family == "own" else (load_small(glm), [1, 2])
    training.to_float32(llm.model)
    batch = training.Batches(training.read_examples(llm, ROWS), 64, 2)[0]

    def loss(model):
        with training.indexer_loss(model) as distilled:
            training.next_token_loss(model, batch)
        return distilled(batch.token_weights)

    found, gradients = jax.jit(jax.value_and_grad(loss))(llm.model)
    targets = captured(llm, ["layers.1.index_ids", *(f"layers.{at}.attention_weights" for at in readers)])
    expected = plain_divergence(llm, targets)
    assert expected > 1e-3 and float(found) == pytest.approx(expected, rel=1e-4)
    moved = {path for path, each in named_weights(gradients) if each.get_value().any()}
    assert moved == {path for path, _ in named_weights(gradients) if ".indexer." in path}

    indexers = llm.model.layers[1].mixer.indexer, gradients.layers[1].mixer.indexer
    for name in ("query", "key", "head_weights"):  # by central differences, along each gradient
        variable, slope = getattr(indexers[0], name), getattr(indexers[1], name).get_value()
        start, size, values = variable.get_value(), np.linalg.norm(slope), []
        for step in (1e-3, -1e-3, 0):
            variable.set_value(start + step * slope / size)
            values.append(plain_divergence(llm, targets))
        assert (values[0] - values[1]) / 2e-3 == pytest.approx(size, rel=0.02)


@pytest.mark.slow
def test_no_product_of_a_training_step_lets_an_accelerator_round_its_factors():
    llm = hybrid(backend="xla")
    batch = training.Batches(training.read_examples(llm, ROWS), 64, 2)[0]

    def loss(model):
        with training.indexer_loss(model) as distilled:
            next_token = training.next_token_loss(model, batch)
        return next_token + distilled(batch.token_weights)

    def precisions(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.params["precision"]
            for inner in jaxprs_in_params(equation.params):
                yield from precisions(inner)

    assert set(precisions(jax.make_jaxpr(jax.grad(loss))(llm.model))) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_only_a_gradient_of_bf16_parameters_warns():
    llm, ids = load_small(PEER_FOLDER / "llama"), np.array([random_ids(0, 8, 96)])
    for _, variable in named_weights(llm.model):
        variable.set_value(variable.get_value().astype(jnp.bfloat16))

    def loss(model):
        return model(ids).sum()

    for gradient in (jax.grad(loss), nnx.grad(loss), jax.grad(jax.jit(loss))):
        with pytest.warns(UserWarning, match='bfloat16 parameters, such as embedding.*param_dtype="float32"'):
            jax.eval_shape(gradient, llm.model)
    training.add_lora(llm, 2)
    with warnings.catch_warnings(action="error", category=UserWarning):
        jax.eval_shape(loss, llm.model)
        jax.eval_shape(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)), llm.model)
        jax.eval_shape(
            jax.grad(lambda x, model: model(embeddings=x).sum()), np.ones((1, 8, 32), "f"), llm.model
        )
        training.to_float32(llm.model)
        jax.eval_shape(jax.grad(loss), llm.model)
