"""Downloads a checkpoint's files from Hugging Face, or finds them in its cache."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hla_jax.errors import CheckpointError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_log = logging.getLogger("hla_jax")


def download(
    hub_id: str, revision: str | None, needed: Sequence[str], optional: Sequence[str] = (), warn: bool = False
) -> Path:
    """Returns the snapshot, with those of the files that the repository has.

    If the Hub cannot be reached, the `needed` ones must be in the cache, and the `optional` ones need not.
    `warn` says to log that some of those are not.
    """
    import huggingface_hub  # slow to import
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        files = [*needed, *optional]
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except Exception as cause:  # the hub's and its HTTP client's errors share no base
        if not (optional and isinstance(cause, LocalEntryNotFoundError)):
            raise _refusal(hub_id, cause) from cause
        reason = _first_line(cause)
    folder = download(hub_id, revision, needed)
    if warn:
        _log.warning("Using only the cached files of %s. Hugging Face said: %s", hub_id, reason)
    return folder


def _refusal(hub_id: str, cause: Exception) -> CheckpointError:
    from huggingface_hub.errors import GatedRepoError

    # The hub reports a refused token as a file that is not in the cache.
    errors = cause, cause.__cause__
    statuses = {getattr(getattr(error, "response", None), "status_code", None) for error in errors}
    if any(isinstance(error, GatedRepoError) for error in errors) or 403 in statuses:
        return CheckpointError(
            f"{hub_id} is gated: accept its terms at https://huggingface.co/{hub_id}, and {_LOG_IN}. "
            "The token must be allowed to read gated repositories"
        )
    advice = f". Check the name. If it is private or gated, accept any terms, and {_LOG_IN}" * (
        401 in statuses
    )
    return CheckpointError(
        f"{hub_id} is not a folder here, and Hugging Face did not give it: {_first_line(cause)}{advice}"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
