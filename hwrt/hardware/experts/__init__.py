"""Keep only some of a model's experts on a device, and run the others from a slower tier.

The graph does not change: `ExpertFeedForward` gets tiered tensors for its stacks. `executable` splits a
segment at those nodes, and gives each to a `DeviceExpertCache`, which computes it with the driver's own
kernels on a pool of slots. So any driver that has the expert bricks takes part as it is.
"""
