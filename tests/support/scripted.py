"""Makes any model say a fixed reply, through the real sampler."""

import contextlib
from unittest import mock

from hla_jax.engine.requests import Generation


@contextlib.contextmanager
def saying(*replies):
    """Each new request says the next of these token lists, and later ones the last.

    A request fails if its grammar does not allow the token that is due.
    """
    original, scripts, left = Generation.sampling_metadata, {}, list(replies)

    def scripted(request, position):
        if request not in scripts:
            scripts[request] = left.pop(0) if len(left) > 1 else left[0]
        metadata = original(request, position)
        token = scripts[request][position + 1 - request.prompt_tokens]
        allowed = metadata.processor and metadata.processor.allowed
        if allowed is not None and not int(allowed[token // 32]) >> token % 32 & 1:
            request.fail(AssertionError(f"the grammar refuses token {metadata.draw} of the script"))
        return metadata._replace(forced=token)

    with mock.patch.object(Generation, "sampling_metadata", scripted):
        yield
