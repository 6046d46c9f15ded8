"""A chat server on trio's own sockets. Each line is a question, and all clients share forward passes.

    python examples/trio_app.py 8001
    nc localhost 8001

MODEL in the environment chooses the model, and HWRT_CONFIG the runtime's settings. SIGTERM or Ctrl-C
closes the port, and lets the answers under way finish.
"""

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator

import trio

import hwrt
from hwrt import llm

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
MAX_LINE_BYTES = 1 << 16
MAX_TOKENS = 128
ANSWER_TIMEOUT_S = 60


async def lines(stream: trio.SocketStream) -> AsyncIterator[str]:
    rest = b""
    async for data in stream:
        *whole, rest = (rest + data).split(b"\n")
        for line in whole:
            yield line.decode(errors="replace").strip()
        if len(rest) > MAX_LINE_BYTES:
            return


async def converse(model: llm.Model, stream: trio.SocketStream) -> None:
    messages = []
    async for line in lines(stream):
        messages.append({"role": "user", "content": line})
        # A timeout or a hang-up leaves the block, which frees the request's place.
        with trio.move_on_after(ANSWER_TIMEOUT_S):
            async with model.generate(messages, max_tokens=MAX_TOKENS) as answer:
                async for piece in answer:
                    await stream.send_all(piece.text.encode())
            messages.append({"role": "assistant", "content": answer.text})
        await stream.send_all(b"\n")


async def main(port: int) -> None:
    async with hwrt.Runtime() as rt, trio.open_nursery() as conversations:
        model = await llm.load(rt, MODEL, weights="q8_0")

        async def serve(stream: trio.SocketStream) -> None:
            with contextlib.suppress(trio.BrokenResourceError):
                try:
                    await converse(model, stream)
                except hwrt.HwrtError as error:
                    await stream.send_all(f"error: {error}\n".encode())

        listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(
                    lambda: trio.serve_listeners(serve, listeners, handler_nursery=conversations)
                )
                print(f"listening on port {listeners[0].socket.getsockname()[1]}", flush=True)
                await anext(signals)
                accepting.cancel_scope.cancel()
        await rt.drain(ANSWER_TIMEOUT_S)
        conversations.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 8001)
