"""Plan the load of a model that generates text."""

import logging
from dataclasses import replace

from hwrt import DType, Placement, Runtime, Tensor
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.checkpoints.weights import match
from hwrt.llm.engine.decoder import MAX_SEQUENCES, Decoder, DecoderLayout
from hwrt.llm.fitting import Demand, Fit, Fitter
from hwrt.llm.load_plan import Builder, Built, LoadOptions, LoadPlan, require_context, stand_ins_for
from hwrt.llm.memory_budget import MemoryBudget
from hwrt.llm.model import Model

logger = logging.getLogger("hwrt.llm")


async def plan_decoder(rt: Runtime, checkpoint: Checkpoint, options: LoadOptions) -> LoadPlan:
    architecture, name = checkpoint.architecture, options.name
    context = options.context or architecture.max_position_embeddings
    require_context(name, context, architecture)
    matched = await rt.to_thread(match, checkpoint, options.weights)

    # Float32 weights ask for float32 throughout. Beside narrower ones, a float16 cache loses little.
    cache_dtype = DType.of("float32" if matched[HEAD].spec.dtype == "float32" else "float16")
    layout = DecoderLayout(
        architecture,
        context,
        options.cache_tokens or context,
        cache_dtype,
        checkpoint.generation,
        has_named_cache=bool(options.cache_tokens),
    )
    specs = stand_ins_for(matched)
    stand_ins = {key: specs[weight] for key, weight in matched.items()} | architecture.computed_weights()
    named = [setting for setting in ("cache_tokens", "context") if getattr(options, setting)]

    async def place(sized: DecoderLayout | None) -> Placement:
        return (await (sized or layout).place(rt, stand_ins, options.device))[0]

    async def measure() -> Demand:
        needs = await layout.memory_needs(rt, stand_ins, options.device)
        demand = Demand(name, list(specs.values()), needs, layout, named, place)
        return Fitter(rt, demand).with_affordable_sequences()

    def prepare() -> Builder:
        tokenizer, eos = checkpoint.read_vocabulary()

        async def build(tensors: dict[str, Tensor], fit: Fit) -> Built:
            for key, array in architecture.computed_weights().items():
                tensors[key] = await rt.put(array, device=tensors[EMBEDDING].device_id)
            sized = fit.layout or layout
            if sized.cache.slots < replace(sized, affordable=MAX_SEQUENCES).cache.slots:
                logger.warning(
                    "%s runs at most %d generations at once, as the recurrent state of each takes %s bytes",
                    name,
                    sized.cache.slots,
                    f"{sized.cache.state_bytes:,}",
                )
            homes = sized.cache_homes(fit.placement)
            decoder = await Decoder.build(rt, sized, tensors, homes, options.may_move, name)
            MemoryBudget.of(rt).add(decoder, has_default_cache=not named)
            return Built(Model(name, decoder, tokenizer, eos, fit.placement), decoder)

        return build

    return LoadPlan(name, "generation", checkpoint, matched, specs, measure, prepare)
