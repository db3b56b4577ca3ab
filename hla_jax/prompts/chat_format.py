"""What a chat format does: it writes a prompt, and constrains and parses the reply."""

import abc
from collections.abc import Sequence

from hla_jax.prompts.constraints import Reasoning
from hla_jax.prompts.messages import Conversation
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.prompts.replies import Reply


class ChatFormat(abc.ABC):
    @abc.abstractmethod
    def encode(self, conversation: Conversation) -> list[int]:
        """Returns the prompt, with one placeholder id for each image."""

    @abc.abstractmethod
    def reply(self, conversation: Conversation, prompt: Sequence[int], stop: Sequence[str]) -> Reply:
        """Returns a parser for one reply to `prompt`."""

    @abc.abstractmethod
    def grammar(
        self, conversation: Conversation, prompt: Sequence[int], output: OutputFormat
    ) -> tuple[str, Reasoning]:
        """Returns the grammar of the replies that `output` and the tools permit, and their free part."""
