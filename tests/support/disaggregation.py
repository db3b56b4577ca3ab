"""The golden models on separate meshes, in one process or in several."""

import numpy as np

from support.caching import REPLY
from support.checkpoints import golden, load_small, within
from support.family_cases import case_images, committed

_SIZES = {"step_tokens": 16, "page_size": 4, "max_sequences": 2, "device_tokens": 32, "host_tokens": 32}


def check_reply(completion, logits):
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert completion.tokens == logits.argmax(axis=1)[: len(completion.tokens)].tolist()
    for likeliest, row in zip(completion.top_logprobs, logprobs, strict=False):
        within(list(likeliest.values()), row[list(likeliest)])
    return completion


def check_golden(family, mesh, prefill_mesh, disk_dir):
    """Checks text, a prefix, a session and images, with tiers. Gives the model, its prompt and the logits."""
    folder, expected = committed(family) if family == "glm" else golden(family)
    llm = load_small(
        folder, mesh=mesh, prefill_mesh=prefill_mesh, disk_dir=disk_dir, disk_tokens=512, **_SIZES
    )
    ids, logits = expected["input_ids"].tolist(), expected["greedy_logits"]
    first, second = (check_reply(llm.generate(ids, **REPLY), logits) for _ in range(2))
    assert first.cached_tokens == 0 < second.cached_tokens

    with llm.session() as session:
        session.generate(ids, max_new_tokens=1)
        session.append(logits.argmax(axis=1)[1:7].tolist())  # so its cache goes back to the prefill mesh
        session.save(f"{disk_dir}/session")
        for each in (session, llm.resume(f"{disk_dir}/session")):
            reply = check_reply(each.generate(**REPLY | {"max_new_tokens": 3}), logits[7:])
            assert reply.cached_tokens == len(ids) + 6
            each.close()

    if family == "glm":
        prompt, images, seen = expected["image_input_ids"], case_images(), expected["image_greedy_logits"]
    else:
        expected = golden(family, part="image")[1]
        prompt, seen = expected["input_ids"], expected["logits"][-1:]
        images = [expected["image_0"], expected["image_1"]]
    check_reply(llm.generate(prompt, images, **REPLY | {"max_new_tokens": len(seen)}), seen)
    within(np.concatenate(list(map(llm.image_features, images))), expected["image_features"], 2e-5)

    stats = llm.stats
    assert (stats.handovers, stats.failed_handovers, stats.held_pages, stats.images_encoded) == (7, 0, 0, 2)
    assert stats.tiers["disk"].hits > 0
    return llm, ids, logits
