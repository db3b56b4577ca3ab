"""Reads the files that say how a checkpoint's prompts are written, and where its replies stop."""

from pathlib import Path

from hla_jax.errors import CheckpointError
from hla_jax.families import Fields, Release
from hla_jax.files import read_json, read_optional_json
from hla_jax.prompts.inputs import PromptReader
from hla_jax.prompts.tokenizer import Tokenizer


def stop_ids_of(release: Release, folder: Path, prompts: PromptReader) -> set[int]:
    path = folder / "generation_config.json"
    published = Fields(read_optional_json(path), str(path)).integers("eos_token_id", [])
    return {*release.stop_ids, *published, *(prompts.tokenizer.stop_ids if prompts.tokenizer else ())}


def prompt_reader(release: Release, folder: Path) -> PromptReader:
    config = release.config
    tokenizer = Tokenizer(folder) if Tokenizer.exists_in(folder) else None
    images = release.images(_image_settings(folder)) if release.images else None
    if images and tokenizer:
        known = tokenizer.special_ids.get(images.placeholder, images.placeholder_id)
        if known != images.placeholder_id:
            raise CheckpointError(
                f"in {folder}, config.json says that images take token id {images.placeholder_id}, "
                f"but the tokenizer has {images.placeholder} at id {known}"
            )
    limit = config.max_positions
    return PromptReader(release.family, tokenizer, images, config.vocab_size, limit, limit)


def _image_settings(folder: Path) -> Fields:
    """Reads the image processor's config. As in `transformers`, processor_config.json comes first."""
    if (path := folder / "processor_config.json").exists():
        processor = Fields(read_json(path), str(path))
        if "image_processor" in processor:
            return processor.section("image_processor")
    path = folder / "preprocessor_config.json"
    return Fields(read_optional_json(path), str(path))
