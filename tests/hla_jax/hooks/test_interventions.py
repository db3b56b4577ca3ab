"""Hooks that replace values, in every kind of call, and what is cached under them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hla_jax

from support.caching import REPLY, TIERS, assert_same_completions
from support.checkpoints import load_small, random_ids, within
from support.equations import Equations, log_softmax
from support.meshes import needs_devices

IDS = random_ids(0, 40)
STEERING = np.random.default_rng(0).standard_normal(96, np.float32)


def steer(value, context=None):
    return value + STEERING


def scale(value, context=None):
    return value * 0.5


def test_zeroing_the_demos_retrieval_heads_loses_the_pass_key():
    llm = load_small("demo")
    prompt = (
        "The pass key is 48213. "
        + "The river rose in the night. " * 10
        + "What is the pass key? The pass key is"
    )

    def without(*heads):
        with llm.hooks({"layers.2.head_out": lambda value, context: value.at[:, heads].set(0)}):
            return llm.generate(prompt, max_new_tokens=8).text

    assert "48213" in llm.generate(prompt, max_new_tokens=8).text
    assert "48213" not in without(0, 1)
    assert "48213" in without(2, 3)


def test_every_call_is_steered_as_the_equations_are(demo, demo_folder):
    with demo.hooks({"layers.1.hidden": steer}):
        reply = demo.generate(IDS, **REPLY)
        logits, scores, traced = demo.logits(IDS), demo.score(IDS[:20], IDS[20:]), demo.trace(IDS).logits
        in_session = demo.session().append(IDS[:20]).generate(IDS[20:], **REPLY)
    expected = Equations(demo_folder).points(IDS + reply.tokens, {"layers.1.hidden": steer})["logits"]
    assert np.abs(expected[:40] - demo.logits(IDS)).max() > 0.1
    within(logits, expected[:40])
    within(traced, expected[:40])
    within(scores, log_softmax(expected)[np.arange(19, 39), IDS[20:]])
    within(reply.logprobs, log_softmax(expected)[39:-1].max(axis=1))
    assert_same_completions([in_session], [reply])


def first_tokens(ids, context=None):
    """Out of order, repeated, and for the first tokens in the future."""
    return ids * 0 + np.resize([5, 0, 2, 2, -1], ids.shape[1])


def as_kernels_take_them(ids):
    ids = first_tokens(ids)
    return np.where(ids <= np.arange(len(ids))[:, None], ids, -1)


def force_expert(ids, context=None):
    """Some tokens then have it twice."""
    return (
        np.where(np.arange(ids.shape[1]) == 0, 5, ids) if isinstance(ids, np.ndarray) else ids.at[:, 0].set(5)
    )


def ban_expert(logits, context=None):
    return logits + np.where(np.arange(logits.shape[1]) == 1, -np.inf, 0)


def forget(state, context):
    return state * (context.positions != 20)[:, None, None, None]


BOTH = {
    "embedded": scale,
    "layers.0.head_out": lambda value, context=None: value * np.arange(value.shape[1])[:, None],
    "layers.0.log_decay": scale,
    "layers.1.expert_ids": force_expert,
    "layers.2.beta": scale,
    "layers.2.router_logits": ban_expert,
    "layers.3.head_out": scale,
    "final_hidden": steer,
    "logits": scale,
}
HOOKS = BOTH | {"layers.3.index_ids": first_tokens, "layers.2.kda_state": forget}
EDITS = BOTH | {"layers.3.index_ids": as_kernels_take_them, "layers.2.kda_state.20": np.zeros_like}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "xla"},
        {"backend": "tpu:interpret"},
        {"stream": True},
        TIERS,
        pytest.param({"mesh": "pp=2,sp=2,tp=2"}, marks=needs_devices),
        pytest.param({"mesh": "ep=2,tp=2"}, marks=needs_devices),
    ],
    ids=str,
)
def test_each_kind_of_replacement_equals_the_equations(demo_folder, options):
    llm, ids = load_small(demo_folder, **options), random_ids(1, 90)
    with llm.hooks(HOOKS):
        reply = llm.generate(ids, **REPLY)
        called = llm.model(np.array([ids[::-1], ids]))[1] if options.keys() <= {"mesh"} else None
    expected = Equations(demo_folder).points(ids + reply.tokens, EDITS)["logits"]
    within(reply.logprobs, log_softmax(expected)[89:-1].max(axis=1))
    if called is not None:
        within(called, expected[:90])


def test_patching_from_another_run_by_position(demo):
    other = random_ids(5, 40)
    saved = demo.capture(other, "layers.1.hidden")["layers.1.hidden"]
    with demo.hooks({"layers.1.hidden": lambda value, context: saved[context.positions]}):
        np.testing.assert_array_equal(demo.capture(IDS, "layers.1.hidden")["layers.1.hidden"], saved)


def test_a_hook_sees_each_token_once_with_its_prompt_and_position(demo):
    seen = []

    def look(value, context):
        seen.extend(zip(context.sequences.tolist(), context.positions.tolist(), strict=True))
        assert (context.name, len(value)) == ("layers.1.hidden", len(context.positions))

    with demo.hooks({"layers.1.hidden": look}):
        replies = demo.generate([IDS, IDS[:33]], max_new_tokens=1, logprobs=20)
    assert sorted(seen) == [*((0, at) for at in range(40)), *((1, at) for at in range(33))]
    assert_same_completions(replies, demo.generate([IDS, IDS[:33]], max_new_tokens=1, logprobs=20))


def test_prefixes_are_not_shared_across_hooks(demo):
    ids = random_ids(7, 40)
    with demo.hooks({"layers.1.hidden": steer}):
        steered = demo.generate(ids, **REPLY)
    plain, again = demo.generate(ids, **REPLY), demo.generate(ids, **REPLY)
    with demo.hooks({"layers.1.hidden": steer}):
        steered_again = demo.generate(ids, **REPLY)
    assert [each.cached_tokens for each in (plain, again, steered_again)] == [0, 32, 0]
    assert_same_completions([steered_again, again], [steered, plain])
    within(plain.logprobs[0], log_softmax(demo.logits(ids))[-1].max())
    assert abs(plain.logprobs[0] - steered.logprobs[0]) > 1e-3


def test_a_session_keeps_its_cache_only_under_the_same_hooks(demo, tmp_path):
    demo.clear_prefixes()
    plain, before = demo.generate(IDS, **REPLY), demo.session().append(IDS)
    with demo.hooks({"layers.1.hidden": steer}):
        steered, inside = demo.generate(IDS, **REPLY), demo.session().append(IDS)
        entering, staying = before.fork().generate(**REPLY), inside.fork().generate(**REPLY)
        inside.fork().save(tmp_path / "session")
    demo.clear_prefixes()
    leaving, resumed = inside.generate(**REPLY), demo.resume(tmp_path / "session").generate(**REPLY)
    assert [each.cached_tokens for each in (entering, staying, leaving, resumed)] == [0, 39, 0, 39]
    assert_same_completions([entering, staying, leaving, resumed], [steered, steered, plain, plain])


def test_an_evaluation_is_not_resumed_across_hooks(demo, tmp_path):
    (text := tmp_path / "text.txt").write_text("The river rose in the night.")
    plain = hla_jax.evaluation.perplexity(demo, text, output=tmp_path / "plain")
    with demo.hooks({"logits": scale}):
        assert hla_jax.evaluation.perplexity(demo, text, output=tmp_path / "hooked").metrics != plain.metrics
    for folder in ("plain", "hooked"):
        with pytest.raises(hla_jax.ConfigError, match="hooks was"), demo.hooks({"logits": scale}):
            hla_jax.evaluation.perplexity(demo, text, output=tmp_path / folder)


@pytest.mark.slow
def test_a_preempted_request_shows_the_same_attention_weights(demo_folder):
    llm, name, seen = load_small(demo_folder, device_tokens=64), "layers.3.attention_weights", {}

    def look(value, context):
        seen[context.sequences[-1], context.positions[-1]] = value[-1]

    with llm.hooks({name: look}):
        reply = llm.generate([IDS[:20], IDS[20:]], max_new_tokens=16, ignore_eos=True)[1]
    assert llm.stats.preemptions
    within(seen[1, 34], Equations(demo_folder).points(IDS[20:] + reply.tokens[:-1])[name][-1])


def test_a_request_keeps_the_hooks_of_its_call_and_shares_steps_with_others(demo):
    plain, stream_outside = demo.generate(IDS[:20], **REPLY), demo.stream(IDS[:20], **REPLY)
    with demo.hooks({"layers.1.hidden": steer}):
        steered, stream_inside = demo.generate(IDS[:20], **REPLY), demo.stream(IDS[:20], **REPLY)
        list(stream_outside)
        hooked = demo.engine.submit(IDS[:20], **REPLY)
        with ThreadPoolExecutor(1) as other_thread:
            unhooked = other_thread.submit(demo.engine.submit, IDS[:20], **REPLY).result()
    steps, done = demo.stats.steps, {}
    while demo.engine.busy:
        done |= {event.request_id: event.completion for event in demo.engine.step()}
    assert demo.stats.steps - steps == REPLY["max_new_tokens"]
    list(stream_inside)
    results = [done[hooked], stream_inside.completion, done[unhooked], stream_outside.completion]
    assert_same_completions(results, [steered, steered, plain, plain])


def test_minus_infinity_bans_a_token_and_inner_blocks_add_hooks(demo):
    (likeliest,), calls = demo.generate(IDS, max_new_tokens=1).tokens, []
    with demo.hooks({"logits": lambda value, context: value.at[:, likeliest].set(-jnp.inf)}):
        with demo.hooks({"logits": lambda value, context: calls.append(value[0, likeliest])}):
            assert demo.generate(IDS, max_new_tokens=1).tokens != [likeliest]
        demo.generate(IDS, max_new_tokens=1)
    assert len(calls) == 1 and calls[0] < -1e29


@pytest.mark.parametrize(
    ("point", "hook", "error", "message"),
    [
        (
            "layers.1.hidden",
            lambda x, _: x[:, 0],
            hla_jax.ConfigError,
            r"hidden was given the shape \[40, 96\]",
        ),
        ("layers.1.hidden", lambda x, _: 0, hla_jax.ConfigError, "hidden must return an array"),
        ("layers.1.hidden", lambda x, _: x / 0, hla_jax.NonFiniteError, "hook at layers.1.hidden"),
        ("layers.1.hidden", lambda x, _: {}["mine"], KeyError, "mine"),
        ("layers.1.expert_ids", lambda x, _: x + 99, hla_jax.ConfigError, "not from 0 to 7"),
        ("layers.1.expert_ids", lambda x, _: x / 2, hla_jax.ConfigError, "integer ids"),
        ("layers.3.index_scores", lambda x, _: x + 1, hla_jax.ConfigError, "read-only"),
        ("layers.1.hiden", steer, hla_jax.ConfigError, "nearest are layers.1.hidden"),
        ("logits", 3, hla_jax.ConfigError, "must be a function"),
    ],
)
def test_a_bad_hook_is_named_and_fails_only_its_call(demo, point, hook, error, message):
    session = demo.session().append(IDS)
    with pytest.raises(error, match=message), demo.hooks({point: hook}):
        demo.logits(IDS)
    assert session.generate(max_new_tokens=1).cached_tokens == 39


def test_a_hook_cannot_call_its_own_model(demo):
    for hook in (lambda *_: demo.logits([1]), lambda *_: demo.model([[1]])):
        with pytest.raises(hla_jax.ConfigError, match="cannot call"), demo.hooks({"logits": hook}):
            demo.logits(IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "remat"), [(None, False), pytest.param("sp=2,tp=2", True, marks=needs_devices)]
)
def test_gradients_at_hook_points_equal_finite_differences(demo_folder, mesh, remat):
    llm, equations, rng = load_small(demo_folder, mesh=mesh), Equations(demo_folder), np.random.default_rng(0)
    points = [
        "embedded",
        "layers.0.log_decay",
        "layers.1.router_logits",
        "layers.2.head_out",
        "layers.3.hidden",
    ]
    shapes = {name: equations.points(IDS)[name].shape for name in points}

    def logit(offsets):
        with llm.hooks(dict.fromkeys(points, lambda value, context: value + offsets[context.name])):
            return llm.model(np.array([IDS]), remat=remat)[0, -1, 7]

    gradients = jax.jit(jax.grad(logit))({name: jnp.zeros(shape) for name, shape in shapes.items()})
    for name, shape in shapes.items():
        step = 1e-7 * rng.standard_normal(shape)
        up, down = (equations.points(IDS, {name: (sign * step).__add__})["logits"][-1, 7] for sign in (1, -1))
        assert np.vdot(gradients[name], step) == pytest.approx((up - down) / 2, rel=2e-3), name


@pytest.mark.slow
def test_a_jitted_call_follows_its_own_models_hooks(demo_folder, caplog):
    first, second, ids = load_small(demo_folder), load_small(demo_folder), np.array([IDS])
    others = [second.model, copy.deepcopy(first.model), nnx.clone(first.model)]
    call = nnx.jit(lambda model: model(ids))
    plain = call(first.model)
    list(map(call, others))  # which writes the first model's static attributes into them
    with first.hooks({"logits": scale}):
        within(call(first.model), plain / 2)
        made_inside = nnx.clone(first.model)
        for other in others:
            within(call(other), plain)
            within(other(ids), plain)
        within(second.logits(IDS), plain[0])
    within(call(first.model), plain)
    within(made_inside(ids), plain)
    assert "No call used" not in caplog.text

    def hooked_inside(model, owner=None):
        with (owner or model).hooks({"logits": scale}):
            return model(ids)

    within(nnx.jit(hooked_inside)(first.model), plain / 2)
    nnx.jit(lambda model: hooked_inside(model, first))(first.model)
    assert "No call used the hooks at logits" in caplog.text


@pytest.mark.slow
def test_a_traced_expert_id_out_of_range_gives_nan(demo):
    with demo.hooks({"layers.1.expert_ids": lambda ids, context: ids.at[-1, 0].set(99)}):
        logits = nnx.jit(lambda model: model(np.array([IDS])))(demo.model)[0]
    assert np.isfinite(logits[:-1]).all() and np.isnan(logits[-1]).all()


def test_blocks_may_end_in_any_order_and_be_entered_again(demo):
    plain, first, second = demo.logits(IDS), demo.hooks({"logits": scale}), demo.hooks({"logits": scale})
    first.__enter__()
    with second:
        within(demo.logits(IDS), plain / 4)
        first.__exit__(None, None, None)
        within(demo.logits(IDS), plain / 2)
    within(demo.logits(IDS), plain)
    with first:
        within(demo.logits(IDS), plain / 2)


def test_a_banned_expert_is_not_chosen_for_its_bias(demo_folder):
    llm = load_small(demo_folder)
    llm.model.layers[1].feed_forward.router_bias[1] = 5
    names = ["layers.1.router_logits", "layers.1.expert_ids"]
    assert (llm.capture(IDS, names)[names[1]] == 1).any(axis=1).all()
    with llm.hooks({names[0]: ban_expert}):
        assert 1 not in llm.capture(IDS, names)[names[1]]
