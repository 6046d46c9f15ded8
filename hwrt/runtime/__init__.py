"""The runtime: config, tensors, programs and jobs."""
