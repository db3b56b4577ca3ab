"""Images, prefixes, sessions and tiers at once, against a family's reference outputs. It suits any mesh."""

import os
from typing import NamedTuple

import numpy as np
import psutil

from support.caching import poisoned
from support.checkpoints import golden, load_small, random_ids, within
from support.equations import log_softmax
from support.family_cases import case_images, committed

RANK_TOKENS = 256


class Example(NamedTuple):
    ids: list[int]
    images: list[np.ndarray]
    logits: np.ndarray
    greedy_logits: np.ndarray


def examples_of(family):
    """A checkpoint's folder, an example of text, and one with images if it takes any."""
    if family == "k3.1":
        (folder, text), pictured = golden(), golden(part="image")[1]
        images, logits = [pictured["image_0"], pictured["image_1"]], pictured["logits"]
        others = [Example(pictured["input_ids"].tolist(), images, logits, logits[-1:])]
    else:
        (folder, text), others = committed(family), []
        if "image_logits" in text:
            outputs = text["image_logits"], text["image_greedy_logits"]
            others = [Example(text["image_input_ids"].tolist(), case_images(), *outputs)]
    return folder, [Example(text["input_ids"].tolist(), [], text["logits"], text["greedy_logits"]), *others]


def load_tiered(family, mesh, ranks, disk_dir, **engine):
    """A rank has two slots and `RANK_TOKENS`: 16 on its devices, 16 on the host, and the rest on the disk."""
    tiers = {
        "device_tokens": 16 * ranks,
        "host_tokens": 16 * ranks,
        "disk_tokens": (RANK_TOKENS - 32) * ranks,
    }
    sizes = {"page_size": 4, "step_tokens": 16, "max_sequences": 2 * ranks}
    llm = load_small(examples_of(family)[0], mesh=mesh, disk_dir=disk_dir, **sizes | tiers | engine)
    runner = llm.engine._core.runner
    runner.buckets = runner.buckets[1:]  # one size less to compile
    poisoned(llm)
    return llm


def continuation(generate, example, *prompt):
    """Checks the greedy reply's tokens and log-probabilities, and returns how many tokens were cached."""
    expected = log_softmax(example.greedy_logits[:6])
    reply = generate(*prompt, max_new_tokens=len(expected), ignore_eos=True, logprobs=20)
    assert reply.tokens == expected.argmax(axis=1).tolist()
    for likeliest, row in zip(reply.top_logprobs, expected, strict=True):
        within(list(likeliest.values()), row[list(likeliest)])
    return reply.cached_tokens


def check_long_context(llm, family, ranks, folder):
    examples, storage = examples_of(family)[1], llm.engine._core.runner.storage
    text, page = examples[0], storage.size.page_size
    assert llm.stats.total_pages * page == ranks * RANK_TOKENS

    # Alone, so that the other ranks are idle.
    within(llm.logits(text.ids), text.logits)
    llm.clear_prefixes()

    # After other prompts, so that all ranks work, and the examples are not on the first.
    noise = [random_ids(seed, 21 + 9 * seed, 64) for seed in range(ranks - 1)]
    steps, images = llm.stats.steps, [[]] * len(noise) + [each.images for each in examples]
    together = llm.logits(noise + [each.ids for each in examples], images)
    for logits, example in zip(together[len(noise) :], examples, strict=True):
        within(logits, example.logits)
    assert ranks == 1 or llm.stats.steps - steps < sum(map(len, together)) / 16

    for example in examples:
        ids, images, length = example.ids, example.images, len(example.logits)
        llm.clear_prefixes()
        assert continuation(llm.generate, example, ids, images) == 0
        assert continuation(llm.generate, example, ids, images) == (length - 1) // page * page > 0

        # The session is saved from one rank, and resumes on an emptier one. Its fork copies a page.
        llm.clear_prefixes()
        with llm.session().append(ids[:-2], images) as session:
            session.save(folder / "session.zip")
            with llm.resume(folder / "session.zip") as resumed, resumed.fork() as fork:
                assert ranks == 1 or resumed.state.cache.rank != session.state.cache.rank
                for each in fork, resumed:
                    assert continuation(each.generate, example, ids[-2:]) == length - 3
    stats = llm.stats
    assert stats.held_pages == stats.cache_losses == 0 < stats.copied_pages
    device, host, disk = stats.tiers.values()
    assert host.hits + host.misses >= device.misses > 0 and disk.hits == host.misses > 0 == disk.misses


def host_bytes(llm):
    """The size of this process's host tier."""
    pools = llm.engine._core.runner.storage.tiered.values()
    return sum(share.cold._frames.nbytes for pool in pools for share in pool.shares.values())


def disk_files():
    """This process's files of the disk tier, also if others use the folder."""
    return [file.path for file in psutil.Process().open_files() if ".hla-cache-" in file.path]


def check_share(llm, family, ranks, folder):
    """Fills every page. This process, of two, must then keep half of what one device would."""
    llm.clear_prefixes()
    llm.generate([random_ids(seed, RANK_TOKENS - 1, 64) for seed in range(ranks)], max_new_tokens=1)
    whole = host_bytes(load_tiered(family, None, ranks, folder, max_sequences=1))
    assert host_bytes(llm) == whole / 2
    on_disk = sum(map(os.path.getsize, disk_files())) / (whole * RANK_TOKENS / 32)
    assert 0.4 < on_disk <= 0.5, on_disk
