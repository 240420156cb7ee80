"""`python -m benchmarks.image_server FOLDER SECONDS` prints its port, and serves the folder on loopback.

It shares the cores with its clients, so it does as little as it can. With a delay it stands for the many
hosts of a real list, and so closes each connection after one answer.
"""

import asyncio
import sys
from pathlib import Path


async def serve(folder: Path, delay: float) -> None:
    head = b"HTTP/1.1 200 OK\r\nContent-Type: image/jpeg\r\n" + b"Connection: close\r\n" * bool(delay)
    answers = {
        f"/{file.name}".encode(): head
        + b"Content-Length: %d\r\n\r\n" % file.stat().st_size
        + file.read_bytes()
        for file in folder.iterdir()
    }
    loop = asyncio.get_running_loop()

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:
            self.transport, self.request = transport, b""

        def data_received(self, data: bytes) -> None:
            self.request += data
            if self.request.endswith(b"\r\n\r\n"):
                path, self.request = self.request.split()[1].partition(b"?")[0], b""
                loop.call_later(delay, self.answer, path)

        def answer(self, path: bytes) -> None:
            self.transport.write(answers[path])
            if delay:
                self.transport.close()

    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
