"""Backends with one fault each, with the checks that must catch it and what those must say."""

import asyncio
import contextlib
import ctypes
import dataclasses
import threading
import time
from functools import partial
from typing import NamedTuple

import anyio
import ml_dtypes
import numpy as np

import hwrt
from hwrt import bricks, hardware
from hwrt.hardware.device import DriverDevice
from hwrt.hardware.worker import Call
from hwrt.values import route_record
from hwrt.values.dtypes import BUILT_IN_DTYPES
from hwrt_simd.driver import Buffer, SimdDriver


class Fault(NamedTuple):
    part: type
    check: str
    complaint: str


FAULTS = []
threads_may_end = threading.Event()


def fails(check, complaint):
    def register(part):
        FAULTS.append(Fault(part, check, complaint))
        return part

    return register


class Driver(SimdDriver):
    """Sound, like `Device` and `Backend`. A fault is a subclass of one of the three."""

    def __init__(self, config):
        super().__init__(config)
        self.capabilities = dataclasses.replace(self.capabilities, **self.declares())

    def declares(self):
        return {}

    def lower(self, node):
        return partial(self.run, super().lower(node), node)

    def run(self, kernel, node, *buffers, **record):
        kernel(*buffers, **record)


class Device(DriverDevice):
    driver = Driver


class Backend(hardware.DriverBackend):
    def __init__(self, device=Device, driver=Driver):
        super().__init__("broken", "1", driver)
        self.device = device

    async def create_device(self, config):
        return self.device(self._driver, config.device_id)


def backend_with(part):
    if issubclass(part, Backend):
        return part()
    return Backend(part, part.driver) if issubclass(part, Device) else Backend(driver=part)


# Lifecycle


@fails("lifecycle.the_backend_describes_itself", "any type of hardware")
class AgreesToAnything(Backend):
    def is_compatible(self, hardware_type):
        return True


@fails("lifecycle.an_unknown_option_is_refused", "must raise ConfigError, but succeeded")
class IgnoresOptions(Backend):
    def validate_config(self, config):
        return super().validate_config({})


@fails("lifecycle.an_open_device_describes_itself", "unknown is None")
class GivesZeroForUnknown(Driver):
    def declares(self):
        return {"bandwidth": 0.0}


@fails("lifecycle.it_claims_only_bricks_that_exist", "Matmul")
class MisspellsABrick(Driver):
    operations = ("Add", "Matmul")


@fails("lifecycle.it_claims_only_bricks_that_exist", "not the names of")
class ClaimsClasses(Driver):
    operations = (bricks.Add, bricks.Multiply)


@fails("lifecycle.metrics_count_runs_and_bytes", "0 operations for 3 runs")
class CountsNothing(Device):
    async def metrics(self):
        return hardware.HardwareMetrics()


@fails("lifecycle.a_reset_starts_afresh", "after a reset, it reports")
@fails("handles.use_after_a_reset_is_an_error", "must raise UseAfterResetError, but succeeded")
class IgnoresAReset(Device):
    async def reset(self):
        pass


@fails("lifecycle.shutdown_finishes_queued_work", "it is closing")
class DropsItsQueue(Device):
    async def shutdown(self):
        self.abandon("it is closing")
        await super().shutdown()


@fails("lifecycle.shutdown_is_final_and_may_be_repeated", "online after its shutdown")
class StaysOnline(Device):
    def is_available(self):
        return True


@fails("lifecycle.shutdown_finishes_queued_work", "no room was left")
class DropsThoseThatWait(Device):
    async def shutdown(self):
        self.worker._fail_waiting(hwrt.DeviceError("no room was left"))
        await super().shutdown()


@fails("lifecycle.shutdown_is_final_and_may_be_repeated", "failed to close with OSError")
class FailsToClose(Driver):
    def close(self):
        raise OSError("the handle is stale")


@fails("lifecycle.closing_leaves_no_thread", "such as .'poller'")
class LeavesAThread(Driver):
    def __init__(self, config):
        super().__init__(config)
        threading.Thread(target=threads_may_end.wait, name="poller", daemon=True).start()


@fails("lifecycle.it_works_under_trio", "no running event loop")
class NeedsAsyncio(Device):
    async def read(self, memory):
        await asyncio.get_running_loop().run_in_executor(None, int)
        return await super().read(memory)


# Handles


@fails("handles.memory_is_counted", "its status counts 0")
class CountsNoMemory(Device):
    def status(self):
        return dataclasses.replace(super().status(), memory_usage=hardware.MemoryUsage(None, 0, None))


@fails("handles.runs_leave_no_memory_behind", "bytes in use")
class LeaksInEachRun(Device):
    async def launch(self, *arguments, **options):
        await self.allocate_memory(16)
        return await super().launch(*arguments, **options)


@fails("handles.past_its_limit_it_refuses_and_goes_on", "must raise OutOfMemoryError")
class IgnoresItsLimit(Device):
    async def initialize(self, config):
        await super().initialize(dataclasses.replace(config, memory_limit=None))


@fails("handles.freeing_twice_is_an_error", "must raise DoubleFreeError")
class FreesTwice(Device):
    async def free_memory(self, memory):
        with contextlib.suppress(hwrt.DoubleFreeError):
            await super().free_memory(memory)


@fails("handles.use_after_free_is_an_error", "reading freed memory must raise")
class NeverFrees(Device):
    async def free_memory(self, memory):
        pass


@fails("handles.a_graph_never_reads_a_freed_constant", "whose constants were freed gave")
class ReadsFreedConstants(Device):
    class driver(Driver):
        def free(self, buffer):
            if buffer.spec.ndim == 1:
                buffer.values[...] = 0

    async def link(self, graph, constants):
        linked = await super().link(graph, constants)
        self._resolve(linked).constants = ()
        return linked


@fails("handles.a_foreign_handle_is_an_error", "another device's memory must raise")
class ReadsByAddressAlone(Device):
    async def read(self, memory):
        return await super().read(dataclasses.replace(memory, device_id=self.device_id))


@fails("handles.tensors_and_graphs_are_told_apart", "reading a linked graph must raise")
class ReadsAGraph(Device):
    async def read(self, memory):
        return np.zeros(0) if memory.memory_type == "cache" else await super().read(memory)


# Copies


class WritesFromTheFirstRow(Driver):
    def write(self, buffer, array, at):
        super().write(buffer, array, 0)


for dtype in sorted(map(str, BUILT_IN_DTYPES)):
    fails(f"copies.{dtype}_is_kept_exactly", "from row 2 on")(WritesFromTheFirstRow)


@fails("copies.float32_is_kept_exactly", "was written has")
class FlushesTinyValues(Driver):
    def write(self, buffer, array, at):
        super().write(buffer, np.where(np.abs(array) < 1e-38, np.copysign(0, array), array), at)


@fails("copies.int64_is_kept_exactly", "was written has")
class Holds32Bits(Driver):
    def write(self, buffer, array, at):
        super().write(buffer, array.astype(np.int32), at)


@fails("copies.its_own_dtypes_are_kept_exactly", "from row 2 on")
class MisplacesItsOwnDtype(WritesFromTheFirstRow):
    def declares(self):
        return {"dtypes": BUILT_IN_DTYPES | {hwrt.DType("float8", np.dtype(ml_dtypes.float8_e5m2), 0.25)}}


@fails("copies.an_undeclared_dtype_is_refused", "must raise UnsupportedError")
class AllocatesAnything(Device):
    class driver(Driver):
        def declares(self):
            return {"dtypes": frozenset({hwrt.DType.of("float32")})}

    async def allocate_tensor(self, spec):
        return await self.allocate_memory(spec.nbytes)


@fails("copies.new_memory_is_zero_even_where_it_is_reused", "new memory has 165")
class ReusesDirtyMemory(Driver):
    spare = None

    def allocate(self, spec):
        return self.spare if self.spare and self.spare.spec == spec else super().allocate(spec)

    def free(self, buffer):
        self.spare = buffer


@fails("copies.allocations_do_not_overlap", "one of several allocations")
class RoundsSizesDown(Driver):
    def __init__(self, config):
        super().__init__(config)
        self.rest = np.zeros(1 << 16, np.uint8)

    def allocate(self, spec):
        buffer, self.rest = Buffer(spec, self.rest[: spec.size]), self.rest[spec.size // 4 * 4 :]
        return buffer


@fails("copies.the_host_and_the_device_share_no_array", "that had been read changed")
class ReadsWithoutACopy(Driver):
    def read(self, buffer):
        return buffer.values


@fails("copies.the_host_and_the_device_share_no_array", "changed with the array")
class WritesWithoutACopy(Driver):
    def write(self, buffer, array, at):
        buffer.filled = array


@fails("copies.a_write_that_does_not_fit_is_refused", "past the end must raise")
class DropsBadWrites(Device):
    async def write(self, *arguments):
        with contextlib.suppress(hwrt.InvalidInputError):
            await super().write(*arguments)


@fails("copies.an_adopted_image_holds_the_exposed_values", "whose constants were adopted")
class LinksOldAddresses(Driver, hardware.MappingDriver):
    def image_layout(self):
        return "plain"

    def expose(self, buffer):
        return hardware.Image(buffer.values.view(np.uint8), "")

    def adopt(self, buffer, image):
        buffer.filled = image.data.view(np.float32)

    def link(self, graph, constants):
        return super().link(graph, {value: Buffer(b.spec, b.values) for value, b in constants.items()})


# Replay


@fails("replay.each_replay_reads_its_own_input", "replay 1 on one array")
class CachesUploads(Driver):
    last = None, None

    def borrow(self, array):
        if array.ctypes.data != self.last[0]:
            self.last = array.ctypes.data, super().borrow(array.copy())
        return self.last[1]


@fails("replay.an_output_outlasts_later_replays", "read after later runs")
class ReturnsItsScratch(Driver):
    scratch = None

    def take(self, buffer):
        self.scratch = buffer.values if self.scratch is None else self.scratch
        self.scratch[...] = buffer.values
        return self.scratch


@fails("replay.a_program_sees_writes_to_its_constants", "after its constants were written")
class BakesConstantsIn(Driver):
    def link(self, graph, constants):
        return super().link(graph, {value: Buffer(b.spec, b.values.copy()) for value, b in constants.items()})


@fails("replay.inner_values_last_until_their_last_use", "graph of 10 nodes is wrong")
class HasOneScratchBuffer(Driver):
    scratch = None

    def run(self, kernel, node, *buffers):
        kernel(*buffers)
        self.scratch = buffers[-1].values if self.scratch is None else self.scratch
        self.scratch[...] = buffers[-1].values
        buffers[-1].filled = self.scratch


@fails("replay.programs_run_side_by_side", "concurrent runs of two programs")
class BindsOneWeightForAll(Driver):
    weight = None

    def run(self, kernel, node, x, weight, out):
        self.weight = self.weight or weight
        kernel(x, self.weight, out)


@fails("replay.an_input_that_does_not_fit_is_refused", "must raise InvalidInputError, but succeeded")
class PadsItsInput(Device):
    async def launch(self, linked, inputs, **options):
        [value] = self._resolve(linked).graph.inputs
        return await super().launch(linked, [np.resize(inputs[0], value.spec.shape)], **options)


@fails("replay.an_index_out_of_range_is_an_error", "of row 5 among 5 must raise")
class ClampsIndices(Driver):
    def run(self, kernel, node, ids, table, out):
        out.values[...] = np.take(table.values, ids.values, 0, mode="clip")


@fails("replay.a_subclass_does_not_get_its_parents_kernel", "a subclass of Add gave")
class ChoosesKernelsByIsinstance(Driver):
    def lower(self, node):
        is_add = isinstance(node.brick, bricks.Add)
        return super().lower(dataclasses.replace(node, brick=bricks.Add()) if is_add else node)


@fails("replay.ragged_rows_replay_at_any_count", "runs no brick on ragged rows")
class DeclinesRaggedRows(Driver):
    operations = ("Add",)

    def supports(self, node):
        return "not today" if node.is_ragged else None


@fails("replay.ragged_rows_replay_at_any_count", "on 9 of 16 rows")
class SkipsAPartialTile(Driver):
    def run(self, kernel, node, *buffers):
        kernel(*buffers)
        buffers[-1].values[max(len(buffers[-1].values) // 4 * 4, 1) :] = 0


@fails("replay.a_timed_run_times_each_node", "gave the times None")
class TimesNothing(Device):
    async def launch(self, *arguments, timed=False, **options):
        return await super().launch(*arguments, **options)


@fails("replay.a_paused_run_keeps_its_values", "a run that was paused")
class SharesItsScratch(Driver):
    def declares(self):
        return {"features": self.capabilities.features | {"pausable"}}

    def link(self, graph, constants):
        linked, scratch = super().link(graph, constants), {}

        def run_steps(inputs, rows, keep, interrupt):
            scratch["inputs"] = inputs
            for _ in range(50):
                time.sleep(0.0002)
                if interrupt.value:
                    yield 1
            return (yield from own_steps(scratch["inputs"], rows, keep, ctypes.c_int(0)))

        own_steps, linked.run_steps = linked.run_steps, run_steps
        return linked


# Ordering


@fails("ordering.a_read_sees_the_write_before_it", "reads between writes")
@fails("ordering.a_run_sees_the_write_before_it_and_not_the_next", "between writes to its input")
class WritesOnAnotherStream(Device):
    async def write(self, *arguments):
        await anyio.sleep(0.001)
        await super().write(*arguments)


@fails("ordering.calls_wait_in_order_at_a_full_queue", "reads between writes")
class DropsWritesWhenFull(Device):
    async def write(self, *arguments):
        if self.worker._room:
            await super().write(*arguments)


@fails("ordering.runs_start_in_order", r"as \[7, 6")
class RunsTheLatestFirst(Device):
    waiting = 0

    async def launch(self, *arguments, **options):
        self.waiting += 1
        for _ in range(20 - 2 * self.waiting):
            await anyio.sleep(0)
        return await super().launch(*arguments, **options)


@fails("ordering.a_free_waits_for_earlier_work", "after they had been freed")
@fails("ordering.synchronize_waits_for_earlier_work", "only 0 of 8")
class LaunchesLate(Device):
    async def synchronize(self):
        pass

    async def launch(self, *arguments, **options):
        await anyio.sleep(0.001)
        return await super().launch(*arguments, **options)


@fails("ordering.a_free_waits_for_earlier_work", "after they had been freed")
class FreesPastAFullQueue(Device):
    async def free_memory(self, memory):
        self.worker._enqueue(Call(lambda: self._memory.free(memory)))


@fails("ordering.a_run_does_not_block_the_loop", "the loop stood still")
class RunsOnTheLoop(Device):
    async def launch(self, linked, inputs, *, rows, keep, on_start):
        await anyio.sleep(0)
        time.sleep(0.1)
        list(self._resolve(linked).run(call := Call(), inputs, rows, keep))
        return call.result


# Cancellation


@fails("cancellation.a_run_whose_on_start_raises_is_not_made", "made anyway")
class TellsOfTheStartAfterwards(Device):
    async def launch(self, *arguments, on_start, **options):
        launch = await super().launch(*arguments, on_start=lambda: None, **options)
        on_start()
        return launch


@fails("cancellation.a_cancelled_caller_returns_at_once", "a caller that gave up waited")
class HoldsItsCaller(Device):
    async def launch(self, *arguments, **options):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.1)
            return await super().launch(*arguments, **options)


@fails("cancellation.cancelled_calls_leave_no_memory_behind", "after allocations were cancelled")
class ForgetsUnclaimedMemory(Device):
    async def allocate_memory(self, size):
        return await asyncio.shield(super().allocate_memory(size))


@fails("cancellation.cancelled_calls_leave_no_memory_behind", "after runs that keep their outputs")
class ForgetsUnclaimedOutputs(Device):
    async def launch(self, *arguments, **options):
        return await asyncio.shield(super().launch(*arguments, **options))


@fails("cancellation.cancelling_does_not_undo_a_free", "after frees were cancelled")
class WaitsBeforeItFrees(Device):
    async def free_memory(self, memory):
        await self.synchronize()
        await super().free_memory(memory)


@fails("cancellation.a_cancelled_run_harms_no_other", "the run after a cancelled one gave")
class TakesTheNextReply(Device):
    replies = ()

    async def launch(self, *arguments, **options):
        self.replies += (asyncio.ensure_future(super().launch(*arguments, **options)),)
        launch, self.replies = await asyncio.shield(self.replies[0]), self.replies[1:]
        return launch


# Routes


class Marking(Driver):
    def run(self, kernel, node, *buffers, record=None):
        words = record and record.buffer.values[record.offset :]
        if record:
            self.mark(partial(kernel, *buffers, record=record), words, node, buffers[0])
        else:
            kernel(*buffers)


@fails("routes.replays_add_up_in_the_record", "after run 2")
class CountsOneRun(Marking):
    def mark(self, kernel, words, node, logits):
        words[route_record.COUNT] = 0
        kernel()


@fails("routes.replays_add_up_in_the_record", "cannot route")
class ClaimsRoutesWithoutARouter(Driver):
    def supports(self, node):
        return "it has no such kernel" if type(node.brick) is bricks.TopKRouter else None


@fails("routes.an_unarmed_run_marks_nothing_and_gives_the_same_bits", "and an unarmed one")
class StaysArmed(Device):
    last = None

    async def launch(self, *arguments, routes, **options):
        self.last = routes or self.last
        return await super().launch(*arguments, routes=self.last, **options)


@fails("routes.a_row_without_experts_poisons_the_record", "after a row with a NaN")
class ClearsThePoison(Marking):
    def mark(self, kernel, words, node, logits):
        words[route_record.POISON] = 0
        kernel()


@fails("routes.the_count_saturates", "near 2³²")
class LetsTheCountWrap(Marking):
    def mark(self, kernel, words, node, logits):
        before = int(words[route_record.COUNT])
        kernel()
        words[route_record.COUNT] = (before + logits.spec.shape[0] * node.brick.k) % 2**32


@fails("routes.padding_rows_are_not_marked", "on 2 of 9 rows")
class CountsPadding(Marking):
    def mark(self, kernel, words, node, logits):
        kernel()
        words[route_record.COUNT] += (node.input_specs[0].shape[0] - logits.spec.shape[0]) * node.brick.k


@fails("routes.a_run_goes_on_without_a_record_that_was_freed", "after they had been freed")
class FailsWithoutItsRecord(Device):
    async def launch(self, *arguments, routes, **options):
        await self.read(routes.memory)
        return await super().launch(*arguments, routes=routes, **options)


# Kernels and claims


@fails("kernels.Tanh", "equiv_scalar failed")
class IsWrongPastATile(Driver):
    def run(self, kernel, node, *buffers):
        kernel(*buffers)
        buffers[-1].values.reshape(-1)[256:] *= 1.001


@fails("kernels.Tanh", "after the run, input 0 has")
class WorksInItsInput(Driver):
    def run(self, kernel, node, x, out):
        kernel(x, out)
        if x.values.dtype == out.values.dtype:
            x.values[...] = out.values


@fails("kernels.Tanh", "it said yes, and then")
class BacksOut(Driver):
    def lower(self, node):
        raise hwrt.UnsupportedError("not after all")


@fails("kernels.Tanh", "claims Tanh, but has a kernel for none")
@fails("replay.each_replay_reads_its_own_input", "no case that it runs")
class SkipsWhatItNames(Driver):
    operations = ("Tanh",)

    def supports(self, node):
        return "not today"


@fails("kernels.Tanh", "claims Tanh, but has a kernel for none")
class ClaimsEverythingAndRunsNothing(SkipsWhatItNames):
    operations = ("*",)


@fails("kernels.Tanh", "`supports` raised KeyError")
class RaisesForSomeDtypes(Driver):
    def supports(self, node):
        return {"float32": None}[node.input_specs[0].dtype]


@fails("kernels.Tanh", "`supports` gave True")
@fails("replay.each_replay_reads_its_own_input", "`supports` gave True")
class SaysTrueForYes(Driver):
    def supports(self, node):
        return True


@fails("kernels.Tanh", "case 0, .* AttributeError")
class ReadsBytes(Driver):
    def take(self, buffer):
        return buffer.values.tobytes()


@fails("kernels.Dot", "claims Dot, but has a kernel for none")
class OnlyExpandsWhatItNames(Driver):
    operations = ("Dot",)

    def supports(self, node):
        return "not fused" if type(node.brick) is bricks.Dot else None


@dataclasses.dataclass(frozen=True)
class Halve(hwrt.Brick):
    def infer(self, x):
        return hwrt.Spec(x.shape)

    def reference(self, x):
        return x / 2


@fails("kernels.of_other_bricks", r"Halve\(\) on .* equiv_scalar failed")
class IsWrongInItsOwnBrick(IsWrongPastATile):
    operations = ("Halve",)


@fails("replay.an_output_outlasts_later_replays", "it hangs|did not end|hung")
class Hangs(Driver):
    def run(self, *arguments):
        threads_may_end.wait()
