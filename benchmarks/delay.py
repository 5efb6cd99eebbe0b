"""`delay.py SECONDS PORT HOST...` relays TCP to each host's sshd, as if over a long link.

The first host is at 127.0.0.1:PORT, the next at PORT+1, and so on. SECONDS is the time of a round
trip. The TCP handshake takes one too, but slow start is not imitated.
"""

import asyncio
import contextlib
import functools
import sys
import time


async def carry(reader, writer, delay):
    under_way = asyncio.Queue()

    async def deliver():
        while True:
            due, data = await under_way.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                return writer.close()
            writer.write(data)

    delivery, data = asyncio.create_task(deliver()), b"?"
    while data:
        data = b""
        with contextlib.suppress(OSError):
            data = await reader.read(1 << 20)
        under_way.put_nowait((time.monotonic() + delay, data))
    await delivery


async def relay(host, round_trip, from_client, to_client):
    await asyncio.sleep(round_trip)
    # The server hears of the connection with the client's first bytes, half a round trip later.
    sending = asyncio.StreamReader()
    waiting = asyncio.create_task(carry(from_client, Feeder(sending), round_trip / 2))
    await asyncio.sleep(round_trip / 2)
    from_server, to_server = await asyncio.open_connection(host, 22)
    await asyncio.gather(
        waiting, carry(sending, to_server, 0), carry(from_server, to_client, round_trip / 2)
    )


class Feeder:
    """A writer whose bytes come out of a reader."""

    def __init__(self, reader):
        self.write, self.close = reader.feed_data, reader.feed_eof


async def main(round_trip, port, *hosts):
    for number, host in enumerate(hosts):
        serve = functools.partial(relay, host, float(round_trip))
        await asyncio.start_server(serve, "127.0.0.1", int(port) + number)
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
