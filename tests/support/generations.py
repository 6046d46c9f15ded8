"""What the tests of the engine ask a model, and how they watch it."""

import random

from support.checkpoints import VOCABULARY


def ids(count, seed=0):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def ask(model, prompt, max_tokens=8, seed=0, **options):
    """Greedy for an even seed, and sampled for an odd one."""
    options = {"temperature": seed % 2, "seed": seed, "ignore_eos": True} | options
    return model.generate(prompt, max_tokens=max_tokens, **options)


async def alone(model, *arguments):
    return outcome(await ask(model, *arguments, reuse_prefix=False))


def outcome(generation):
    return generation.tokens, generation.logprobs


def is_idle(model):
    now = model.activity()
    return not (
        now.running
        or now.waiting
        or now.paused
        or now.used_tokens
        or now.window_used_tokens
        or now.used_state_slots
    )


def watch_steps(model, before=lambda chunks: None):
    """A list that gets, for each pass, the rows of each request."""
    steps, step = [], model.decoder.step

    async def watched(chunks):
        steps.append({chunk.request_id: len(chunk.tokens) for chunk in chunks})
        before(chunks)
        return await step(chunks)

    model.decoder.step = watched
    return steps
