"""OpenAI's Responses API without stored state. A request runs as the chat completion that it amounts to."""
