"""Generate text: the scheduler that batches requests, the paged KV cache, the forward pass, and sampling."""
