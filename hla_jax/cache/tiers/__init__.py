"""KV cache offloading over device, host and disk tiers. Each tier has a copy of the one above."""
