"""`llm.model` on embeddings, packed sequences and images, and layers inside a user's own Flax model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hla_jax
from hla_jax.config import KdaConfig

from support.checkpoints import golden, load_small, random_ids, within
from support.equations import Equations
from support.family_cases import committed
from support.meshes import needs_devices

IDS = np.array([random_ids(0, 70), random_ids(1, 70)])
SEGMENTS = np.repeat([[4, 1, 4], [0, 0, 2]], [1, 66, 3], axis=1)
PARTS = [(0, slice(0, 1)), (0, slice(1, 67)), (0, slice(67, 70)), (1, slice(0, 67)), (1, slice(67, 70))]
MESHES = [
    pytest.param(mesh, marks=[needs_devices, pytest.mark.slow]) for mesh in ("sp=2,ep=2,tp=2", "pp=2,sp=2")
]


@pytest.mark.parametrize("mesh", [None, *MESHES])
def test_packed_sequences_from_embeddings_do_not_see_each_other(demo_folder, mesh):
    model, equations = load_small(demo_folder, mesh=mesh).model, Equations(demo_folder)
    logits = model(embeddings=model.embed(IDS), segment_ids=SEGMENTS)
    for row, own in PARTS:
        within(logits[row, own], equations.points(IDS[row, own])["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["glm", "qwen3.5-moe"])
def test_traced_segments_restart_positions_and_overflow_is_not_silent(case):
    llm, ids = load_small(committed(case)[0]), IDS % 80
    call = jax.jit(lambda segments: llm.model(ids, segment_ids=segments, max_segments=3))
    logits = call(SEGMENTS)
    for row, own in PARTS:
        within(logits[row, own], llm.logits(ids[row, own]))
    assert np.isnan(call(np.arange(140).reshape(2, 70) // 10)).all()


@pytest.mark.slow
def test_attention_weights_of_packed_sequences_count_their_own_positions(demo, demo_folder):
    seen = []
    with demo.hooks({"layers.3.attention_weights": lambda value, context: seen.append(value)}):
        demo.model(IDS, segment_ids=SEGMENTS)
    for row, own in PARTS:
        expected = Equations(demo_folder).points(IDS[row, own])["layers.3.attention_weights"]
        within(seen[row][own], np.pad(expected, [(0, 0), (0, 0), (0, 70 - len(expected))]))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, *MESHES])
def test_images_give_the_golden_logits(mesh):
    folder, expected = golden(part="image")
    llm, images = load_small(folder, mesh=mesh), [expected["image_0"], expected["image_1"]]
    inputs = llm.model_inputs([[1, 2, 3], expected["input_ids"]], [[], images])
    within(llm.model(**inputs)[1], expected["logits"])
    for cut in (inputs["ids"][1:], inputs["ids"][:, :8]):
        with pytest.raises(hla_jax.PromptError, match="outside the ids"):
            llm.model(cut, images=inputs["images"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either ids or embeddings"),
        ({"ids": IDS, "embeddings": np.zeros((2, 70, 96))}, "either ids or embeddings"),
        ({"embeddings": np.zeros((70, 96))}, r"\[batch, tokens, 96\], not float64 \[70, 96\]"),
        ({"ids": IDS, "segment_ids": SEGMENTS[:1]}, r"shape \[2, 70\]"),
        ({"ids": IDS, "segment_ids": SEGMENTS, "max_segments": 2}, "has 3 sequences"),
        ({"ids": IDS, "images": ["shape.png"]}, "model_inputs"),
    ],
)
def test_bad_arguments_are_named(demo, arguments, message):
    with pytest.raises(hla_jax.PromptError, match=message):
        demo.model(**arguments)


def test_traced_segments_need_a_bound(demo):
    with pytest.raises(hla_jax.PromptError, match="max_segments"):
        jax.jit(lambda segments: demo.model(IDS, segment_ids=segments))(SEGMENTS)


@pytest.mark.parametrize("layer", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_a_mixer_alone_equals_the_equations(demo, demo_folder, layer):
    module = hla_jax.nn.Mixer(demo.config.layers[layer].mixer, 96, rngs=nnx.Rngs(0))
    module.mixer, equations = demo.model.layers[layer].mixer, Equations(demo_folder)
    equations.points([0])
    x = np.random.default_rng(0).standard_normal((2, 70, 96), np.float32)
    out, at = module(x, SEGMENTS), f"layers.{layer}."
    for row, own in PARTS:
        within(
            out[row, own],
            equations.mla(x[row, own], at) if layer else equations.kda(x[row, own], at + "self_attn."),
        )


@pytest.mark.slow
def test_layers_train_inside_a_users_model(demo):
    import optax

    class Delay(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(8, 96, rngs=rngs), nnx.Linear(96, 8, rngs=rngs)
            kda = KdaConfig(heads=2, key_heads=2, key_width=16, value_width=16, taps=4)
            self.mixer = hla_jax.nn.Mixer(kda, 96, rngs=rngs)
            self.layer = hla_jax.nn.DecoderLayer(demo.config.layers[3], 96, rngs=rngs)

        def __call__(self, ids):
            x = self.embed(ids)
            return self.head(self.layer(x + self.mixer(x)))

    @nnx.jit
    def step(model, optimiser, ids):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, 1:], ids[:, :-1]).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimiser.update(model, gradients)
        return value

    model, rng = Delay(nnx.Rngs(0)), np.random.default_rng(0)
    optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    losses = [step(model, optimiser, jnp.asarray(rng.integers(8, size=(4, 16)))) for _ in range(100)]
    assert losses[0] > 1.5 and losses[-1] < 0.2  # it has learnt to repeat the token before
