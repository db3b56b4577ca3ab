import functools

import pytest

from support.chat_formats import FORMATS, Chat, write_format


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Gives the `Chat` of a format, and of a kind of vocabulary."""

    @functools.cache
    def chat_of(name, kind="byte-level"):
        write_format(folder := tmp_path_factory.mktemp("chat"), name, kind)
        return Chat(folder, name)

    return chat_of


@pytest.fixture(params=FORMATS)
def chat(request, chats):
    return chats(request.param)
