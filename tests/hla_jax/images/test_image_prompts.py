"""Where images go in a prompt, and how they pass through the engine."""

import base64

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax import memory
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine import images as engine_images
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families import presets, read_release
from hla_jax.layers.executor import Flattener

from support.checkpoints import editing_json, editing_tensors, golden, load_small, random_ids, within
from support.family_cases import committed
from support.images import noise, saved
from support.operators import fast_engine_backends

A, B, LARGE = noise(0), noise(1), noise(2, 140, 170)
MARKER, PAD = "<|kimi_image_placeholder|>", 265
GREEDY = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": True}


def written(llm, prompt, images):
    return llm.tokenizer.decode(llm.engine.prompts.read(prompt, images).ids)


def block(heading, tokens, start=""):
    return f"<|media_begin|>{heading}<|media_content|>{start}{'<|media_pad|>' * tokens}<|media_end|>"


def test_images_take_their_places_in_a_text_or_else_go_first(demo):
    assert demo.image_placeholder == MARKER
    first, second = block("image 44x30", 4), block("image 20x9", 1)
    assert written(demo, f"a{MARKER}b{MARKER}", [A, A[:9, :20]]) == f"a{first}b{second}"
    assert written(demo, "ab", [A, A[:9, :20]]) == f"{first}{second}ab"
    assert written(demo, "", A) == first
    assert written(demo, "c", [[A, B]]) == block("video 44x30", 4, "00:00:00.000") + "c"


def test_an_image_is_written_with_its_size_before_scaling(demo):
    assert written(demo, "", [noise(0, 300, 600)]) == block("image 600x300", 72)


@pytest.mark.parametrize("count", [0, 1])
def test_a_quoted_placeholder_in_a_message_stays_text(demo, count):
    quote = f"{MARKER} <|media_begin|><|media_pad|>"
    messages = [{"role": "user", "content": quote}]
    ids = demo.tokenizer.encode_chat(messages, thinking=False, images=[A] * count)
    assert ids.count(PAD) == count
    assert bytes(token for token in ids if token < 256).count(quote.encode()) == 1
    assert (
        demo.chat(messages, thinking=False, images=[A] * count, max_new_tokens=1).prompt_tokens
        == len(ids) + 3 * count
    )


def test_a_placeholder_without_images_stays_text_with_a_warning(demo, caplog):
    assert demo.engine.prompts.read(MARKER).ids == list(MARKER.encode())
    assert "no images" in caplog.text


def test_every_way_to_put_an_image_in_a_chat_gives_the_same_reply(demo, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(A))
    url = "data:image/png;base64," + base64.b64encode(saved(A)).decode()

    def question(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]

    ids = demo.tokenizer.encode_chat(question({"type": "image", "image": A}), thinking=False)
    assert block("image 44x30", 1) + "What?" in demo.tokenizer.decode(ids)
    expected, options = demo.generate(ids, [A], **GREEDY), {"thinking": False, **GREEDY}
    for messages, images in [
        (question({"type": "image_url", "image_url": {"url": url}}), ()),
        (question({"type": "image_url", "image_url": str(path)}), ()),
        (question({"type": "image", "path": path}), ()),
        (question({"type": "image"}), [A]),
        (question(), [A]),
    ]:
        assert demo.chat(messages, images=images, **options).logprobs == expected.logprobs
    other, plain = demo.chat([question(), question()], images=[[B], []], **options)
    assert other.logprobs != expected.logprobs
    within(plain.logprobs, demo.chat(question(), **options).logprobs)


def test_stream_score_and_trace_take_images(demo):
    made = demo.generate("a", [A], **GREEDY)
    assert "".join(demo.stream("a", [A], **GREEDY)) == made.text
    within(demo.score("a", made.tokens, images=[A]), made.logprobs)
    within(demo.trace("a", [A]).logits, demo.logits("a", [A]))


@fast_engine_backends
@pytest.mark.parametrize("step_tokens", [1, 5])
def test_images_across_the_edges_of_chunks_beside_text(backend, step_tokens):
    folder, expected = golden(part="image")
    llm, text = load_small(folder, backend, step_tokens=step_tokens, image_cache_bytes=0), golden()[1]
    images = [expected["image_0"], expected["image_1"]]
    before, logits, after = llm.logits(
        [text["input_ids"][:7], expected["input_ids"], text["input_ids"][:9]], [[], images, None]
    )
    within(logits, expected["logits"])
    within(before, text["logits"][:7])
    within(after, text["logits"][:9])
    assert (llm.stats.images_encoded, llm.stats.image_cache_hits) == (2, 0)


def test_a_preempted_request_sees_its_image_again(demo_folder):
    llm = load_small(demo_folder, step_tokens=16, device_tokens=64, image_cache_bytes=0)
    prompts, images, options = [[1, PAD, 2]] * 3, [[A], [B], [A[::-1]]], GREEDY | {"max_new_tokens": 30}
    alone = [llm.generate(*each, **options) for each in zip(prompts, images, strict=True)]
    for ours, expected in zip(llm.generate(prompts, images, **options), alone, strict=True):
        within(ours.logprobs, expected.logprobs)
    assert llm.stats.preemptions > 0


def test_features_are_cached_by_content(demo_folder):
    llm, cold = (
        load_small(demo_folder),
        [load_small(demo_folder).logits("Same text", [image]) for image in (A, B)],
    )
    assert np.abs(cold[0] - cold[1]).max() > 0.1
    for image, expected, counts in ((A, cold[0], (1, 0)), (B, cold[1], (2, 0)), (saved(A), cold[0], (2, 1))):
        np.testing.assert_array_equal(llm.logits("Same text", [image]), expected)
        assert (llm.stats.images_encoded, llm.stats.image_cache_hits) == counts


def test_equal_bytes_in_another_shape_and_an_array_changed_in_place_are_new_content(demo_folder):
    llm, image = load_small(demo_folder), np.zeros((28, 56, 3), np.uint8)
    for each in (image, image.reshape(56, 28, 3), image.reshape(2, 28, 28, 3)):
        llm.image_features(each)[:] = np.nan
    image[0, 0] = 1
    llm.image_features(image)
    assert (llm.stats.images_encoded, llm.stats.image_cache_hits) == (4, 0)
    assert np.isfinite(llm.image_features(0 * image)).all()


def test_the_least_recent_features_are_evicted(demo_folder):
    llm = load_small(demo_folder, image_cache_bytes=2 * 4 * 96 * 4)
    first = llm.logits("a", [B])
    for image in (A, A[::-1], A):
        llm.image_features(image)
    np.testing.assert_array_equal(llm.logits("a", [B]), first)
    assert (llm.stats.images_encoded, llm.stats.image_cache_hits) == (4, 1)


def test_new_weights_in_the_tower_empty_the_cache(demo_folder):
    llm = load_small(demo_folder)
    before, gain = llm.image_features(A), llm.model.vision.merger.projector.gain
    gain.set_value(-gain.get_value())
    within(llm.image_features(A), -before)
    gain.set_value(gain.get_value() * np.nan)
    with pytest.raises(hla_jax.NonFiniteError, match="the vision tower"):
        llm.generate("a", [A])


@pytest.mark.slow
def test_images_of_any_size_compile_nothing_after_warm_up(folder):
    with editing_json(folder / "config.json") as config:
        config["vision_config"]["vt_hidden_size"] = 34  # so that no other test has compiled it
    llm, counter = load_small(write_random(folder, config)), CompilationCounter()
    llm.warm_up()
    warmed, rng = counter.count, np.random.default_rng(0)
    for seed in range(20):
        frame = noise(seed, *np.exp(rng.uniform(0, 6.5, 2)).astype(int))
        llm.generate("a", [[frame] * (1 + seed % 4)], max_new_tokens=2)
    assert counter.count == warmed > 0
    assert llm.stats.images_encoded == 20


@fast_engine_backends
def test_the_towers_memory_is_linear_in_patches(backend):
    model = describe_model(read_release(presets.k31_tower()), backend)
    flat, used = Flattener.of(block := model.vision.blocks[0]), []
    for patches in (4096, 65536):
        inputs = (jax.ShapeDtypeStruct((patches, width), np.float32) for width in (1024, 64))
        lowered = model.programs.jit(engine_images._apply, static=3).lower(
            flat.structure, backend, "float32", flat.leaves(block), np.int32(0), *inputs
        )
        used.append(lowered.compile().memory_analysis().temp_size_in_bytes)
    assert used[0] < 300e6
    assert used[1] < 17 * used[0]


def test_bfloat16_features_are_near_those_of_float32(demo_folder, demo):
    exact = demo.image_features(LARGE)
    error = load_small(demo_folder, dtype="bfloat16").image_features(LARGE) - exact
    assert 0 < np.linalg.norm(error) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("prompt", "images", "phrase"),
    [
        ([1, PAD, PAD], [A], "images, 1, .* 2"),
        ([1, PAD], [], "images, 0, .* 1"),
        ([1, 2], [A], "images, 1, .* 0"),
        (MARKER, [A, B], "images, 2, .* 1"),
        (["a", "b"], [A], "for 2 prompts"),
        (["a", "b"], A, "for 2 prompts"),
        ("a", [LARGE] * 20, "past the cache's limit"),
        ([1] * 500 + [PAD], [LARGE], "535 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_that_do_not_fit_their_prompt(demo, prompt, images, phrase):
    with pytest.raises(hla_jax.PromptError, match=phrase):
        demo.logits(prompt, images)


def test_parts_and_images_that_differ_in_number(demo):
    with pytest.raises(hla_jax.PromptError, match="places for 2 images, but `images` has 1"):
        demo.chat([{"role": "user", "content": [{"type": "image"}] * 2}], images=[A])


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_an_image_for_a_text_only_family(name):
    llm = load_small(committed(name)[0])
    assert llm.image_placeholder is None
    with pytest.raises(hla_jax.PromptError, match=f"{llm.family} model takes text only"):
        llm.generate(random_ids(0, 4, 90), images=[A])


def test_glm_takes_no_clips():
    with pytest.raises(hla_jax.PromptError, match="takes no clips"):
        load_small(committed("glm")[0]).image_features([A, B])


def test_an_image_too_large_for_the_memory(demo, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: 10**5)
    with pytest.raises(hla_jax.CapacityError, match="vision tower on 140 patches"):
        demo.generate("a", [LARGE])


def test_a_placeholder_id_that_disagrees_with_the_tokenizer(folder):
    with editing_json(folder / "config.json") as config:
        config["media_placeholder_token_id"] = 264
    with pytest.raises(hla_jax.CheckpointError, match=r"id 264, .* <\|media_pad\|> at id 265"):
        load_small(folder)


def test_a_tower_may_be_absent_but_not_in_part(folder, demo, caplog):
    with editing_tensors(folder) as tensors:
        del tensors["mm_projector.post_norm.weight"]
    with pytest.raises(hla_jax.CheckpointError, match=r"post_norm\.weight is missing"):
        load_small(folder)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if not name.startswith("language_model.")]:
            del tensors[name]
    llm = load_small(folder)
    assert "takes text only" in caplog.text
    np.testing.assert_array_equal(llm.logits("abc"), demo.logits("abc"))
    with pytest.raises(hla_jax.PromptError, match="text only"):
        llm.logits("abc", [A])


@pytest.mark.parametrize(
    "change", [{"patch_size": 16}, {"image_std": [1, 0, 1]}, {"fixed_output_tokens": 9}], ids=str
)
def test_preprocessing_that_we_do_not_implement_is_refused(folder, change):
    with editing_json(folder / "preprocessor_config.json") as config:
        config["media_proc_cfg"] |= change
    with pytest.raises(
        hla_jax.ConfigError, match=f"preprocessor_config.json: media_proc_cfg.{next(iter(change))}"
    ):
        load_small(folder)
