"""Run a plan's segments in order. A value that goes from one device to another passes through the host."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hwrt.bricks.assertions import Evidence
from hwrt.compiler.plan import LinkedSegment
from hwrt.devices.user_code import UserCode
from hwrt.graph.graph import Node, Value
from hwrt.hardware.started_runs import LaunchArguments
from hwrt.hardware.types import Launch
from hwrt.memory.scope import Origin
from hwrt.memory.tensors import Tensors, require_writable
from hwrt.runs.result import TokenResult
from hwrt.runs.run import Run
from hwrt.scheduling import history
from hwrt.values.dtypes import Array
from hwrt.values.errors import InvalidInputError
from hwrt.values.memory import DeviceMemory, Tensor
from hwrt.values.sizes import Sizes
from hwrt.values.spec import Spec

Values = dict[Value, Array | Tensor]
"""The inputs and the intermediate values of a run that are live."""

_LARGEST_TABLE_ON_LOOP = 1 << 15


class _WithTables(Values):
    """The values of a run with symbolic sizes. Each table is computed when it is first needed."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    def __missing__(self, value: Value) -> Array:
        assert value.table is not None
        table = self[value] = value.table.at(value.spec, self._sizes)
        return table


class Executor:
    """Moves a run's values to each segment's device, launches the segment, and builds the result."""

    def __init__(self, tensors: Tensors, user_code: UserCode, allows_inline: bool) -> None:
        self._tensors, self._user_code, self._allows_inline = tensors, user_code, allows_inline

    async def execute(self, run: Run) -> TokenResult | None:
        """Run the plan's segments once. Return `None` if the run has to be placed again."""
        plan, graph, now = run.plan, run.plan.graph, run.devices.loop.now
        rows = run.rows
        values: Values = _WithTables(rows) if type(rows) is Sizes else {}
        made_on: dict[Value, str] = {}
        try:
            segments = (
                run.segments
                or plan.segment_cache.get(run.instrumentation)
                or await plan.link(run.instrumentation)
            )
            if type(rows) is Sizes and not rows.environment.admits(rows):  # Linking has added guards.
                for listener in run.listeners:
                    listener.on_failure()
                return None
            run.segments, run.started_at, run.inline = segments, now(), None
            run.node_us = np.zeros(len(graph.nodes)) if run.instrumentation.is_timed else None
            for value, given in zip(graph.inputs, run.inputs.operands, strict=True):
                is_ready = type(given) is np.ndarray and given.dtype == value.spec.dtype.storage
                if is_ready and given.flags.c_contiguous and given.flags.aligned and not run.listeners:  # type: ignore[union-attr]
                    values[value] = given  # type: ignore[assignment]
                else:
                    values[value] = await self._input(run, value, given)
            for linked in segments:
                if not await self._run_segment(run, linked, values):
                    for listener in run.listeners:
                        listener.on_failure()
                    return None
                made_on |= dict.fromkeys(linked.segment.graph.outputs, linked.segment.supervisor.id)
            outputs = []
            for value in graph.outputs:
                # It is popped, so that a value that is returned twice is copied the second time.
                device_id = made_on.pop(value, None)
                is_final = device_id is not None and run.keep is None
                outputs.append(
                    values[value] if is_final else await self._output(run, value, values, device_id)
                )
        except BaseException:
            for listener in run.listeners:
                listener.on_failure()
            raise

        run.finished_at, decision, times = now(), run.decision, run.run_us
        for device_id in times:
            run.devices[device_id].note_success(decision.survey.kind)
        run_us, devices = sum(times.values()), tuple(times) or decision.placement.devices[:1]
        result = TokenResult(
            output=decision.specialization.arrange(outputs),
            tokens_processed=run.tokens,
            run_us=run_us,
            queued_us=max(1e6 * (run.finished_at - (run.placed_at or 0)) - run_us, 0.0),
            budget=run.budget,
            device_id=max(times, key=times.__getitem__, default=devices[0]),
            devices=devices,
            placement=decision.placement,
            deadline_met=None if run.options.deadline is None else run.finished_at <= run.priority.deadline,
        )
        for at, listener in enumerate(run.listeners):
            try:
                await listener.on_result(run, result, outputs)
            except BaseException:
                for unfinished in run.listeners[at:]:
                    unfinished.on_failure()
                raise
        return result

    async def _run_segment(self, run: Run, linked: LinkedSegment, values: Values) -> bool:
        """Launch one segment and store its outputs in `values`. Return `False` if it was declined."""
        supervisor, graph, read_before, exposed, expiring, origins, references = linked.segment
        tensors, rows, wanted = self._tensors, run.rows, run.instrumentation.nodes
        if wanted and len(run.plan.assignments) == 1:  # A plan of one node needs no extra splits.
            exposed = [node for node in run.plan.supervisors if node in wanted]
            read_before = exposed if graph.written else []
        for tensor, replica in linked.replicas:
            await tensors.refresh(tensor, replica)
        before = {}
        for node in read_before:
            before[node] = [await self._on_host(run, value, values) for value in node.inputs]
        inputs: list[Array | DeviceMemory] = []
        for value in graph.inputs:
            if value.table and value not in values and value.spec.live(rows).size > _LARGEST_TABLE_ON_LOOP:
                values[value] = await self._user_code.call(partial(values.__getitem__, value), None)
            if isinstance(operand := values[value], Tensor):
                inputs.append(
                    operand.memory if operand.device_id == supervisor.id else await tensors.read(operand)
                )
            else:
                inputs.append(operand)
        if graph.written and run.dependency is not None:
            require_writable(run.dependency.writes)
            tensors.mark_changed(run.dependency.writes)

        routes = None
        for listener in run.listeners:
            routes = listener.before_launch(run, supervisor.id, graph) or routes
        keep = run.keep is not None and run.segments is not None and linked is run.segments[-1]
        # A segment of one traced node is timed by `run_us`.
        is_timed = run.node_us is not None and bool((origins != origins[0]).any())
        arguments = LaunchArguments(linked.handle, inputs, rows, keep, is_timed, routes)
        if references is not None:  # The segment calls a user's Python `reference`.
            with self._user_code.slot(references, run.priority) as run.slot:
                await run.slot.enter()
                launch = await supervisor.launch(arguments, graph, run, run.slot)
        elif not (launch := self._launch_inline(run, linked, arguments)):
            launch = await supervisor.launch(arguments, graph, run)
        if launch is None:
            return False

        run.run_us[supervisor.id] = run.run_us.get(supervisor.id, 0.0) + launch.run_us
        if run.node_us is not None and launch.node_us is not None:
            run.node_us += np.bincount(origins, launch.node_us, len(run.node_us))
        elif run.node_us is not None:
            run.node_us[origins[0]] += launch.run_us
        for value, output in zip(graph.outputs, launch.outputs, strict=True):
            if isinstance(output, DeviceMemory):
                values[value] = tensors.adopt(output, value.spec.live(rows), run.keep or Origin(""))
            else:
                values[value] = output
        for listener in run.listeners:
            await listener.after_launch(run, linked.segment, values)
        for node in exposed:
            evidence = await self._evidence(run, node, values, before.get(node))
            for listener in run.listeners:
                await listener.on_node(run, node, evidence)
        for value in expiring:
            del values[value]
        return True

    def _launch_inline(self, run: Run, linked: LinkedSegment, arguments: LaunchArguments) -> Launch | None:
        """Run on the loop's thread if the run has measured shorter than the hop to the device's thread."""
        decision, supervisor = run.decision, linked.segment.supervisor
        timings = decision.history.timings.get(decision.history_key) if decision.history else None
        if timings is None or timings.typical_us >= history.FAST_US or not self._allows_inline:
            return None
        is_plain = len(run.segments or ()) == 1 and not (arguments.timed or arguments.routes)
        if not (is_plain and timings.is_cheaper_than(history.FAST_US)):
            return None
        if (done := supervisor.launch_inline(arguments, run)) is None:
            return None
        launch, run.inline = done
        return launch

    async def _input(self, run: Run, value: Value, given: Array | Tensor | Spec) -> Array | Tensor:
        """Convert an input to the graph's dtype and layout. Copy it if a listener needs that."""
        tensors, dtype = self._tensors, value.spec.dtype
        if isinstance(given, Spec):
            raise InvalidInputError(f"{given} has no values; a run needs an array or a Tensor")
        if not isinstance(given, Tensor):
            given = await tensors.plain(given, dtype)
        elif given.dtype is not dtype:
            given = await tensors.converted(given, dtype)
        # A caller may change an array, or a tensor that it shares with another library, at any time.
        is_borrowed = not isinstance(given, Tensor) or (given.sharer is not None and given not in run.writes)
        if is_borrowed and any(listener.needs_copy(value) for listener in run.listeners):
            return await tensors.host_copy(given)
        return given

    async def _output(self, run: Run, value: Value, values: Values, made_on: str | None) -> Array | Tensor:
        """Return the value as the caller gets it.

        An input or a constant that is returned as is gets copied.
        """
        tensors = self._tensors
        output = run.plan.constants[value] if value.is_constant else values[value]
        if isinstance(output, Tensor):
            if made_on is not None:
                return output
            output = await tensors.read_as(output, value.spec.dtype)
        elif made_on is None and not run.keep:
            output = await tensors.host_copy(output)
        return await tensors.put(output, made_on or run.plan.home, run.keep) if run.keep else output

    async def _evidence(
        self, run: Run, node: Node, values: Values, inputs: Sequence[Array] | None
    ) -> Evidence:
        if inputs is None:
            wanted = node.inputs if run.instrumentation.nodes[node] else ()
            inputs = [await self._on_host(run, value, values) for value in wanted]
        return run.plan.supervisors[node].device.capabilities.evidence(
            node.live(run.rows).brick,
            inputs,
            [await self._on_host(run, value, values) for value in node.outputs],
            [await self._on_host(run, value, values) for value in node.written],
        )

    async def _on_host(self, run: Run, value: Value, values: Values) -> Array:
        operand = run.plan.constants[value] if value.is_constant else values[value]
        return (
            await self._tensors.read_as(operand, value.spec.dtype) if isinstance(operand, Tensor) else operand
        )
