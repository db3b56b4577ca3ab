"""Prefill and decode on separate meshes, in one process."""

import contextlib
import itertools
import re
import shutil

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import hla_jax
from hla_jax.analysis.verification import describe
from hla_jax.cli import options
from hla_jax.engine import disaggregation, handover
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.engine.pool_core import PoolCore
from hla_jax.evaluation.journal import model_settings
from hla_jax.training.lora import add_lora

from support.caching import REPLY, assert_as_cold, assert_same_completions
from support.checkpoints import load_small, random_ids, within
from support.disaggregation import check_golden, check_reply
from support.interrupts import interrupt_at
from support.meshes import needs_devices
from support.serving import serving

pytestmark = needs_devices
SIZES = {"step_tokens": 16, "page_size": 4, "max_sequences": 2, "device_tokens": 192}
LONG = REPLY | {"max_new_tokens": 40}
_seeds = itertools.count()


def fresh(length):
    """A prompt of which no prefix is cached."""
    return random_ids(next(_seeds), length)


@pytest.fixture(scope="module")
def cold(two_layers):
    return load_small(two_layers, prefix_cache=False, step_tokens=16)


@pytest.fixture(scope="module")
def loaded(two_layers):
    """The meshes differ in their stages, in the size and stripes of pages, and in their padded heads."""
    return load_small(two_layers, mesh="sp=3", prefill_mesh="pp=2,tp=2", max_waiting=4, **SIZES)


@pytest.fixture
def llm(loaded):
    yield loaded
    stats = loaded.stats
    assert (stats.held_pages, stats.running, stats.waiting) == (0, 0, 0) and not loaded.engine.busy


@pytest.fixture
def piece_by_piece(monkeypatch):
    monkeypatch.setattr(disaggregation, "PIECES_PER_STEP", 1)
    monkeypatch.setattr(handover, "_PIECE_BYTES", 1)  # so a piece is a page, which starts inside the source's


@contextlib.contextmanager
def counting(llm):
    """Gives the growth of the counters, and of the tokens that each mesh has computed, after the block."""

    def now():
        cores = {name: getattr(llm.engine._core, name).stats().tokens for name in ("prefill", "decode")}
        return {name: value for name, value in vars(llm.stats).items() if isinstance(value, int)} | cores

    before, growth = now(), {}
    yield growth
    growth |= {name: value - before[name] for name, value in now().items()}


def finish(llm):
    """Returns each request's last event, in the order in which they came."""
    ended = {}
    while llm.engine.busy:
        ended |= {event.request_id: event for event in llm.engine.step() if event.finished}
    return ended


def is_halfway(llm):
    return any(each.handover for each in llm.engine._core._transfers)


def step_until(llm, condition):
    for _ in range(200):
        if condition(llm):
            return
        llm.engine.step()
    pytest.fail("it never happened")


@pytest.mark.slow
def test_each_mesh_computes_only_its_part_and_no_cache_goes_through_the_host(llm, cold, monkeypatch):
    cores = llm.engine._core.decode, llm.engine._core.prefill
    for storage in (core.runner.storage for core in cores):
        storage.caches = jax.tree.map(
            lambda x: jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding), storage.caches
        )
    used = [{d.id for x in jax.tree.leaves(core.runner.model) for d in x.devices()} for core in cores]
    assert (llm.mesh, llm.prefill_mesh, used) == ("sp=3", "pp=2,tp=2", [{0, 1, 2}, {3, 4, 5, 6}])
    advance = handover.Handover.advance

    def on_devices(*arguments):
        with monkeypatch.context() as patch:  # JAX's transfer guard does not cover a CPU
            patch.setattr(type(jax.tree.leaves(llm.model)[0]), "_value", property(pytest.fail))
            return advance(*arguments)

    monkeypatch.setattr(handover.Handover, "advance", on_devices)
    with counting(llm) as growth:
        assert_as_cold([llm.generate(prompt := fresh(30), **REPLY)], [prompt], cold)
    assert (growth["prefill"], growth["handovers"], growth["failed_handovers"]) == (29, 1, 0)
    assert growth["decode"] == 5
    caches = cold.engine._core.runner.storage.caches
    state, row = sum(x[0].nbytes for x in caches[0]), sum(x[0, 0].nbytes for x in jax.tree.leaves(caches[1]))
    assert growth["handover_bytes"] == state + 29 * row


@pytest.mark.slow
def test_decoding_goes_on_during_a_prefill_step_and_a_hand_over(llm, cold, piece_by_piece, monkeypatch):
    prompts, engine, prefill = [fresh(5), fresh(40)], llm.engine, llm.engine._core.prefill
    first = engine.submit(prompts[0], **LONG)
    step_until(llm, lambda llm: llm.engine._core.decode.stats().running)
    second, steps = engine.submit(prompts[1], **LONG), prefill.stats().steps

    def first_decodes():
        return [(event.request_id, len(event.tokens)) for event in engine.step()][:1] == [(first, 1)]

    with monkeypatch.context() as patch:
        patch.setattr(PoolCore, "is_collectable", False)  # as if the prefill step took that long
        assert all(first_decodes() for _ in range(5)) and prefill.stats().steps == steps
    monkeypatch.setattr(PoolCore, "is_collectable", True)
    while not is_halfway(llm):
        assert first_decodes()
    assert all(first_decodes() for _ in range(3)) and is_halfway(llm)
    ended = finish(llm)
    assert_same_completions(
        [ended[first].completion, ended[second].completion], cold.generate(prompts, **LONG)
    )


@pytest.mark.slow
def test_prefixes_samples_scores_and_hooks(llm, cold):
    prompt = fresh(45)
    llm.generate(prompt, **REPLY)
    with counting(llm) as growth:
        again = llm.generate([*prompt, 7], **REPLY)
    assert_as_cold([again], [[*prompt, 7]], cold)
    assert again.cached_tokens == growth["cached_tokens"] == 40 and growth["prefill"] == 5
    assert llm.engine._core.decode.stats().idle_pages == 0 < llm.stats.idle_pages

    sampled = REPLY | {"n": 2, "seed": 1, "temperature": 1.0, "repetition_penalty": 1.3}
    with counting(llm) as growth:
        assert_same_completions(
            llm.generate(prompt := fresh(20), **sampled), cold.generate(prompt, **sampled)
        )
    assert (growth["prefill"], growth["handovers"]) == (19, 1)

    with counting(llm) as growth:
        within(llm.logits(prompt), cold.logits(prompt))
        within(llm.score(prompt[:3], prompt[3:]), cold.score(prompt[:3], prompt[3:]))
    assert growth["decode"] == growth["handovers"] == 0

    def hooked(model):
        with model.hooks({"embedded": lambda value, context: value * (context.positions[:, None] % 3)}):
            return [model.generate(prompt, **REPLY)]

    assert_same_completions(hooked(llm), hooked(cold))
    assert_as_cold([llm.generate([3], **REPLY)], [[3]], cold)


@pytest.mark.slow
def test_a_session_moves_between_the_meshes_and_is_never_recomputed(llm, cold, tmp_path):
    def reply(session, prompt):
        with counting(llm) as growth:
            context, completion = session.tokens + prompt, session.generate(prompt, **REPLY)
        assert_as_cold([completion], [context], cold)
        assert completion.cached_tokens == growth["cached_tokens"] == len(context) - len(prompt) - 1
        return growth

    with llm.session().append(fresh(38)) as session:
        session.save(tmp_path / "on prefill")
        first = reply(session, [])
        assert (first["prefill"], first["handovers"]) == (0, 1)
        assert reply(session, fresh(2))["handovers"] == 0
        with session.fork() as fork:
            later = reply(fork, fresh(21))
        assert (later["prefill"], later["handovers"]) == (21, 2)
        session.save(tmp_path / "on decode")
        assert_as_cold([cold.resume(tmp_path / "on decode").generate(**REPLY)], [session.tokens], cold)
    with llm.resume(tmp_path / "on prefill") as resumed:
        reply(resumed, fresh(9))


@pytest.mark.slow
def test_a_session_that_times_out_in_a_prefill_step_keeps_no_page(llm, monkeypatch):
    clock = iter([0, 0, 1e9])  # when it is submitted, and before each step
    with llm.session().append(fresh(9)) as session, pytest.raises(hla_jax.DeadlineError):
        monkeypatch.setattr(llm.engine._core.decode, "now", lambda: next(clock))
        session.generate(fresh(60), timeout=1, **REPLY)
    assert llm.stats.held_pages == 0


@pytest.mark.slow
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("point", ["read", "send", "laid_out", "write"])
def test_a_failed_hand_over_is_recomputed(llm, cold, piece_by_piece, monkeypatch, caplog, point, times):
    prompts, work, failures = [fresh(5), fresh(30)], getattr(handover.Endpoint, point), [point] * times
    ids = [llm.engine.submit(prompts[0], **LONG)]
    step_until(llm, lambda llm: llm.engine._core.decode.stats().running)

    def failing(*arguments):
        result, (piece,) = work(*arguments), (x for x in arguments if isinstance(x, handover.Piece))
        if piece.layer and failures:  # after the first layer has arrived
            raise OSError(f"{failures.pop()} broke")
        return result

    monkeypatch.setattr(handover.Endpoint, point, failing)
    with counting(llm) as growth:
        ids.append(llm.engine.submit(prompts[1], **LONG))
        ended = finish(llm)
    assert_same_completions([ended[each].completion for each in ids], cold.generate(prompts, **LONG))
    assert (growth["failed_handovers"], growth["handovers"]) == (times, 2 - times)
    assert f"OSError: {point} broke" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("end", ["abort", "timeout", "eviction"])
def test_a_hand_over_that_ends_halfway(llm, cold, piece_by_piece, monkeypatch, end):
    decode = llm.engine._core.decode
    request = llm.engine.submit(prompt := fresh(30), timeout=1000, **REPLY)
    step_until(llm, is_halfway)
    assert decode.stats().held_pages == 3 and llm.stats.waiting == 1
    if end == "abort":
        llm.engine.abort(request)
        assert not finish(llm)
    elif end == "timeout":
        monkeypatch.setattr(decode, "now", lambda: 1e9)
        assert isinstance(finish(llm)[request].error, hla_jax.DeadlineError)
    else:
        with counting(llm) as growth:
            assert decode.allocate_session(192)
            assert_as_cold([finish(llm)[request].completion], [prompt], cold)
        assert growth["failed_handovers"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_hand_over_leaves_other_requests_sound(llm, cold, piece_by_piece):
    prompts, interrupts = [fresh(9), fresh(14)], []
    expected, files = cold.generate(prompts, **REPLY), ("disaggregation", "handover", "pool_", "prompt_")
    for line in itertools.count(0, 41):
        llm.engine.submit(prompts[0], **REPLY)
        try:
            with interrupt_at(line, tuple(f"hla_jax.engine.{name}" for name in files)):
                llm.generate(prompts[1], max_new_tokens=1)
            break
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)  # as a notebook does, with all that its frames refer to
        finally:
            assert_same_completions([event.completion for event in finish(llm).values()], expected[:1])
            assert llm.stats.held_pages == 0, line
    assert len(interrupts) > 25


@pytest.mark.slow
def test_prompts_wait_for_room_and_a_preempted_one_goes_back_to_the_prefill_mesh(llm, cold):
    prompts = [fresh(length) for length in (70, 70, 150, 9, 60)]
    with counting(llm) as growth:
        assert_same_completions(llm.generate(prompts, **LONG), cold.generate(prompts, **LONG))
    assert growth["preemptions"] > 0 == growth["failed_handovers"] == growth["sessions_dropped"]
    assert growth["handovers"] == len(prompts) + growth["preemptions"]
    assert growth["decode"] <= 40 * len(prompts) + growth["preemptions"]


@pytest.mark.slow
def test_the_queue_is_bounded_and_a_priority_goes_first(llm):
    ids = [llm.engine.submit(fresh(9), **LONG) for _ in range(5)]
    step_until(llm, lambda llm: llm.engine._core.decode.stats().running == 2)
    urgent = llm.engine.submit(fresh(9), priority=5, **REPLY)
    with pytest.raises(hla_jax.BusyError, match="6 requests are running or waiting"):
        llm.engine.submit(fresh(9))
    ended = list(finish(llm))
    assert ended[0] == urgent and sorted(ended[1:]) == ids


@pytest.mark.slow
def test_new_weights_reach_the_prefill_mesh_even_in_mid_hand_over(llm, cold, piece_by_piece):
    prompt = fresh(30)
    before = cold.generate(prompt, **REPLY)
    request = llm.engine.submit(prompt, **REPLY)
    step_until(llm, is_halfway)
    weights = [x for model in (llm.model, cold.model) for x in (model.embedding, model.layers[0].mixer.taps)]
    old = [weight.get_value() for weight in weights]
    for weight in weights:
        weight.set_value(weight.get_value() * -2)
    after = cold.generate(prompt, **REPLY)
    assert after.logprobs != before.logprobs
    assert_same_completions([llm.generate(prompt, **REPLY), finish(llm)[request].completion], [after] * 2)
    for weight, value in zip(weights, old, strict=True):
        weight.set_value(value)
    assert_same_completions([llm.generate(prompt, **REPLY)], [before])


@pytest.mark.slow
def test_the_server_scores_a_prompt_and_compiles_nothing_after_a_warm_up(llm, cold):
    llm.engine._core.warm_up(max_patches=1)
    prompts = [fresh(30), fresh(3), fresh(9)]
    expected = cold.generate([*prompts[:2], prompts[0] + prompts[2]], **REPLY)
    scores, counter = cold.score(prompts[0][:1], prompts[0][1:]), CompilationCounter()
    with serving(llm) as served:
        scored = served.post(
            "/v1/completions", {"prompt": prompts[0], "max_tokens": 1, "echo": True, "logprobs": 1}
        )
        within(scored["choices"][0]["logprobs"]["token_logprobs"][1:-1], scores)
        assert served.tokens(prompt=prompts[1], max_tokens=5) == expected[1].tokens
        session = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
        served.post(f"{session}/append", {"prompt": prompts[0]})
        assert served.tokens(f"{session}/completions", prompt=prompts[2], max_tokens=5) == expected[2].tokens
        served.tokens(f"{session}/completions", prompt=prompts[2], max_tokens=1)
        served.call("DELETE", session)
        assert served.metric("hla_handovers_total") == llm.stats.handovers
    assert counter.count == 0


@pytest.mark.slow
def test_golden_outputs_with_images_prefixes_sessions_and_tiers(tmp_path, monkeypatch):
    llm, ids, logits = check_golden("kimi-k3.1", "dp=2,tp=2", "pp=2,sp=2", tmp_path)

    def with_broken_disk(end, *arguments):
        monkeypatch.undo()
        end.storage.counts.failure = hla_jax.CheckpointError("the disk has failed")
        return {}

    for losses, point in enumerate(["read_offloaded", "write_offloaded"], 1):
        monkeypatch.setattr(handover.Endpoint, point, with_broken_disk)
        check_reply(llm.generate(ids, **REPLY), logits)
        assert (llm.stats.cache_losses, llm.stats.failed_handovers, llm.stats.held_pages) == (
            losses,
            losses,
            0,
        )


@pytest.mark.slow
def test_reports_name_the_prefill_mesh(llm, cold):
    assert describe(llm).endswith("mesh sp=3, prefill mesh pp=2,tp=2")
    assert model_settings(llm)["prefill_mesh"] == "pp=2,tp=2" and "prefill_mesh" not in model_settings(cold)


def test_training_is_refused(llm):
    with pytest.raises(hla_jax.ConfigError, match="prefill_mesh"):
        hla_jax.finetune(llm, [[1, 2, 3]])
    with pytest.raises(hla_jax.ConfigError, match="prefill_mesh cannot take a new adapter"):
        add_lora(llm, 2)


@pytest.mark.parametrize(
    ("mesh", "prefill_mesh", "message"),
    [
        ("dp=4,tp=2", "sp=2", "cannot share devices, so it needs 10 devices, and JAX has 8"),
        (slice(0, 4), slice(2, 6), "they overlap, in the devices 2, 3"),
        (None, "pp=3", "in prefill_mesh, pp=3 is more than the model's 2 layers"),
    ],
)
def test_meshes_that_cannot_be_used_are_refused_with_ones_that_can(two_layers, mesh, prefill_mesh, message):
    given = [Mesh(jax.devices()[x], ("sp",)) if isinstance(x, slice) else x for x in (mesh, prefill_mesh)]
    with pytest.raises(hla_jax.ConfigError, match=message) as refusal:
        load_small(two_layers, mesh=given[0], prefill_mesh=given[1])
    pairs = re.findall(r'mesh="(\S+)" with prefill_mesh="(\S+)"', str(refusal.value))
    llm = load_small(two_layers, mesh=pairs[0][0], prefill_mesh=pairs[0][1])
    assert len(pairs) == 3 and (llm.mesh, llm.prefill_mesh) == pairs[0]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["device_tokens", "host_tokens", "disk_tokens"])
def test_two_meshes_on_one_host_must_fit_it_together(two_layers, tmp_path, monkeypatch, setting):
    def load(**meshes):
        disk_dir = tmp_path if setting == "disk_tokens" else None
        return load_small(two_layers, mesh="tp=1", disk_dir=disk_dir, **{setting: 2**22}, **meshes)

    def leave(free):
        if setting == "disk_tokens":
            monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
        else:
            monkeypatch.setattr(hla_jax.memory, "host_bytes", lambda: free)

    usage = shutil.disk_usage(tmp_path)
    leave(10**7)
    with pytest.raises(hla_jax.CapacityError) as refusal:
        load()
    number, unit = re.search(r"([\d.]+) ([MG])B needed", str(refusal.value)).groups()
    leave(int(1.5 * float(number) * {"M": 1e6, "G": 1e9}[unit]))
    load()
    with pytest.raises(hla_jax.CapacityError, match=f"lower .*{setting}"):
        load(prefill_mesh="tp=1")


def test_the_flag_and_what_it_refuses(two_layers, hla):
    command = "generate", two_layers, "--ids", "1,2", "--prefill-mesh"
    assert "in prefill_mesh, there is no axis 'xp'" in hla(*command, "xp=2", status=2).err
    assert "name both meshes" in hla(*command, "tp=2", "--mesh", "auto", status=2).err
    assert "streamed weights go to one device" in hla(*command, "tp=2", "--stream", status=2).err


@pytest.mark.slow
def test_the_flags_reach_both_meshes(two_layers, cold, hla, monkeypatch):
    load, models = options.load_model, []
    monkeypatch.setattr(options, "load_model", lambda *x, **y: models.append(load(*x, **y)) or models[-1])
    flags = "--mesh", "dp=2", "--prefill-mesh", "ep=2", "--redundant-experts", "2", "--rebalance-steps", "1"
    printed = hla("generate", two_layers, "--ids", "1,2,3,4,5,6,7", "-n", "8", *flags).out
    assert list(map(int, printed.split())) == cold.generate([1, 2, 3, 4, 5, 6, 7], max_new_tokens=8).tokens
    stats = models[0].stats
    assert stats.handovers == 1 and stats.experts_copied > 0 and len(stats.expert_load) == 4
