"""A TCP proxy on loopback that holds up each HTTP request, as a distant server would."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


@dataclass(frozen=True)
class Proxy:
    """`delay` (in seconds) and `requests` are shared with the proxy's process: use their `value`."""

    port: int
    delay: Any
    requests: Any


@contextmanager
def delaying_proxy(server_port: int) -> Iterator[Proxy]:
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = Proxy(listener.getsockname()[1], context.Value("d"), context.Value("q"))
        process = context.Process(target=_serve, args=(listener, server_port, proxy), daemon=True)
        process.start()
    try:
        yield proxy
    finally:
        process.terminate()


def _serve(listener: socket.socket, server_port: int, proxy: Proxy) -> None:
    async def serve() -> None:
        server = await asyncio.start_server(partial(_connect, server_port, proxy), sock=listener, limit=2**22)
        await server.serve_forever()

    asyncio.run(serve())


async def _connect(
    port: int, proxy: Proxy, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    await asyncio.gather(_pass_on(reader, to_server, proxy), _pass_on(from_server, writer, proxy))


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: Proxy) -> None:
    with suppress(ConnectionError):
        while data := await reader.read(2**22):
            if data.startswith(_METHODS):
                proxy.requests.value += 1
                await asyncio.sleep(proxy.delay.value)
            writer.write(data)
            await writer.drain()
    writer.close()
