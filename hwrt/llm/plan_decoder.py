"""Plan the load of a model that generates text."""

import logging
from dataclasses import replace

from hwrt import DType, ExpertCache, MemoryNeeds, Placement, Runtime, Tensor
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.checkpoints.weights import match
from hwrt.llm.engine.decoder import MAX_SEQUENCES, Decoder, DecoderLayout
from hwrt.llm.experts.decoder import TieredDecoder
from hwrt.llm.experts.layers import ExpertLayers, find_expert_layers
from hwrt.llm.experts.learning import Learner
from hwrt.llm.experts.sizing import ExpertSizing
from hwrt.llm.fitting import Demand, Fit, Fitter
from hwrt.llm.load_plan import Builder, Built, LoadOptions, LoadPlan, require_context, stand_ins_for
from hwrt.llm.memory_budget import MemoryBudget
from hwrt.llm.model import Model
from hwrt.routes import warm_routes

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

    async def needs_of(sized: DecoderLayout) -> MemoryNeeds:
        return await sized.memory_needs(rt, stand_ins, options.device)

    traced: list[ExpertLayers | None] = []

    async def expert_layers() -> ExpertLayers | None:
        if not traced:
            traced.append(find_expert_layers(await layout.trace(rt, stand_ins), specs))
        return traced[0]

    has_named_devices = bool(options.device or rt.config.device.prefer)
    sizing = ExpertSizing(rt, specs, options.experts.memory, has_named_devices, expert_layers, needs_of)
    warming = None
    if (recording := options.experts.recording) and (found := await expert_layers()):
        warming = await rt.to_thread(warm_routes, recording, found.routers, found.experts, found.k)
        if warming is None:
            logger.warning("the recording in expert_routes fails closed or has no counts, so it is not used")

    async def measure() -> Demand:
        experts = sizing if architecture.experts else None
        demand = Demand(name, list(specs.values()), await needs_of(layout), layout, named, place, experts)
        return Fitter(rt, demand).with_affordable_sequences()

    def prepare() -> Builder:
        tokenizer, eos = checkpoint.read_vocabulary()

        async def build(tensors: dict[str, Tensor], fit: Fit, experts: ExpertCache | None) -> Built:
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
            given = rt, sized, tensors, homes, options.may_move, name
            if experts is None or fit.experts is None:
                decoder = await Decoder.build(*given)
            else:
                learner = Learner(rt, experts, fit.experts.found, options.experts.policy, name)
                if warming is not None:
                    await learner.learn(warming)
                if warming is not None or experts.host_id is not None:
                    await experts.preload()
                decoder = await TieredDecoder.build(*given, experts=experts, fit=fit.experts, learner=learner)
            MemoryBudget.of(rt).add(decoder, has_default_cache=not (named or sized.grows))
            return Built(Model(name, decoder, tokenizer, eos, fit.placement), decoder)

        return build

    return LoadPlan(name, "generation", checkpoint, matched, specs, measure, prepare)
