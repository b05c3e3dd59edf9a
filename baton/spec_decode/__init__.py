"""Internal. Speculative decoding: where drafts come from, and whether to try them."""
