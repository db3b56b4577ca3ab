"""The KV cache and recurrent state: their arrays, the block manager, prefix caching and offloading."""
