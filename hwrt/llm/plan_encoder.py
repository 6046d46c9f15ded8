"""Plan the load of an encoder."""

from dataclasses import replace

from hwrt import ExpertCache, Placement, Runtime, Tensor
from hwrt.llm.checkpoints.weights import match
from hwrt.llm.encoders.checkpoint import EncoderCheckpoint
from hwrt.llm.encoders.engine import EncoderEngine
from hwrt.llm.encoders.network import Encoder, Network
from hwrt.llm.engine.decoder import MAX_ROWS, DecoderLayout
from hwrt.llm.fitting import Demand, Fit
from hwrt.llm.load_plan import Builder, Built, LoadOptions, LoadPlan, require_context, stand_ins_for
from hwrt.llm.model import Model


async def plan_encoder(rt: Runtime, checkpoint: EncoderCheckpoint, options: LoadOptions) -> LoadPlan:
    name, context = options.name, int(options.context or await rt.to_thread(checkpoint.own_context))
    require_context(name, context, checkpoint.architecture)
    matched = await rt.to_thread(match, checkpoint, options.weights or checkpoint.default_weights)
    network, specs = Network(checkpoint.architecture, checkpoint.task.head, context), stand_ins_for(matched)
    forward = network.forward({key: specs[weight] for key, weight in matched.items()})

    async def place(layout: DecoderLayout | None) -> Placement:
        return await rt.place(forward, *network.input_specs(MAX_ROWS), device=options.device)

    async def measure() -> Demand:
        needs = await rt.memory_needs(forward, *network.input_specs(MAX_ROWS), device=options.device)
        # Working memory grows with the rows, and the largest pass has more than a placement is made for.
        working = needs.working * network.planned_rows // MAX_ROWS
        needs = replace(needs, working=working, total={id: n + working for id, n in needs.total.items()})
        return Demand(name, list(specs.values()), needs, None, (), place)

    def prepare() -> Builder:
        tokenizer, reader = checkpoint.read_vocabulary(name, context)

        async def build(tensors: dict[str, Tensor], fit: Fit, experts: ExpertCache | None) -> Built:
            encoder = await Encoder.build(rt, network, tensors, fit.placement.devices, options.may_move)
            engine = EncoderEngine(name, encoder, reader, checkpoint)
            return Built(Model(name, engine, tokenizer, frozenset(), fit.placement), encoder)

        return build

    return LoadPlan(name, checkpoint.task.kind, checkpoint, matched, specs, measure, prepare)
