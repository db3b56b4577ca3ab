import functools

import pytest

from support.chat_formats import FORMATS, Chat


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Gives the `Chat` of a format, and of a kind of vocabulary."""
    return functools.cache(lambda *name: Chat(tmp_path_factory.mktemp("chat"), *name))


@pytest.fixture(params=FORMATS)
def chat(request, chats):
    return chats(request.param)
