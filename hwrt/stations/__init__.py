"""Each device as the runtime uses it: behind a queue by urgency, with its health and its limits."""
