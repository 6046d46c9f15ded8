"""Plan the load of an encoder."""

from dataclasses import replace

from hwrt import Placement, Runtime, Tensor
from hwrt.llm.checkpoints.weights import match
from hwrt.llm.encoders.checkpoint import EncoderFolder
from hwrt.llm.encoders.engine import EncoderEngine
from hwrt.llm.encoders.network import Encoder, Network
from hwrt.llm.encoders.vocabulary import own_context, read_vocabulary
from hwrt.llm.engine.decoder import MAX_ROWS, DecoderLayout
from hwrt.llm.fitting import Demand, Fit
from hwrt.llm.load_plan import Builder, Built, LoadOptions, LoadPlan, require_context, stand_ins_for
from hwrt.llm.model import Model


async def plan_encoder(rt: Runtime, checkpoint: EncoderFolder, options: LoadOptions) -> LoadPlan:
    name, context = options.name, int(options.context or await rt.to_thread(own_context, checkpoint))
    require_context(name, context, checkpoint.architecture)
    matched = await rt.to_thread(match, checkpoint, options.weights or "float32")
    network, specs = Network(checkpoint.architecture, checkpoint.head, context), stand_ins_for(matched)
    forward = network.forward({key: specs[weight] for key, weight in matched.items()})

    async def place(layout: DecoderLayout | None) -> Placement:
        return await rt.place(forward, *network.input_specs(MAX_ROWS), device=options.device)

    async def measure() -> Demand:
        needs = await rt.memory_needs(forward, *network.input_specs(MAX_ROWS), device=options.device)
        # Working memory grows with the rows, and the largest pass has more than a placement is made for.
        working = needs.working * network.most_rows // MAX_ROWS
        needs = replace(needs, working=working, total={id: n + working for id, n in needs.total.items()})
        return Demand(name, list(specs.values()), needs, None, (), place)

    def prepare() -> Builder:
        tokenizer, reader = read_vocabulary(checkpoint, name, context)

        async def build(tensors: dict[str, Tensor], fit: Fit) -> Built:
            encoder = await Encoder.build(rt, network, tensors, fit.placement.devices, options.may_move)
            engine = EncoderEngine(name, encoder, reader, checkpoint)
            return Built(Model(name, engine, tokenizer, frozenset(), fit.placement), encoder)

        return build

    return LoadPlan(name, checkpoint.kind, checkpoint, matched, specs, measure, prepare)
