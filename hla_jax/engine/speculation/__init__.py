"""Speculative decoding: drafts, their verification, and the commit of the accepted tokens."""
