"""A program that talks to the broker by `broker-messages.md` alone, without our code."""

import asyncio
import hashlib
import hmac
import json
import threading
from contextlib import contextmanager

import aio_pika

from benchmarks.harness.faults import until


class Stranger:
    def __init__(self, url, prefix, secret, loop):
        self.prefix, self._loop = prefix, loop
        salt = f"triptych:{prefix}".encode()
        self._key = hashlib.scrypt(secret.encode(), salt=salt, n=16384, r=8, p=1, dklen=32)
        self.connection = self.do(aio_pika.connect(url))

        async def channel():
            return await self.connection.channel()

        self.channel = self.do(channel())

    def do(self, call):
        return asyncio.run_coroutine_threadsafe(call, self._loop).result(60)

    def inbox(self, *topics):
        queue = self.do(self.channel.declare_queue(exclusive=True))
        for topic in topics:
            self.do(queue.bind(f"{self.prefix}.news", topic))
        return queue

    def queue(self, name):
        return self.do(self.channel.get_queue(f"{self.prefix}.{name}"))

    def depth(self, name):
        return self.queue(name).declaration_result.message_count

    def sign(self, body):
        return hmac.new(self._key, body, "sha256").hexdigest()

    def publish(self, queue, body, ticket, **headers):
        headers = {"signature": self.sign(body), **headers}
        message = aio_pika.Message(body, headers=headers, message_id=ticket, delivery_mode=2)
        self.do(self.channel.default_exchange.publish(message, f"{self.prefix}.{queue}"))

    def submit(self, model, ticket, inbox, request, **headers):
        job = {"version": 1, "type": "job", "ticket": ticket, "reply_to": inbox.name}
        body = json.dumps({**job, "request": request}).encode()
        self.publish(f"jobs.{model}", body, ticket, **headers)

    def tell(self, kind, **fields):
        body = json.dumps({"version": 1, "type": kind, **fields}).encode()
        news = self.do(self.channel.get_exchange(f"{self.prefix}.news"))
        self.do(news.publish(aio_pika.Message(body, headers={"signature": self.sign(body)}), kind))

    def take(self, queue, no_ack=True):
        return until(lambda: self.do(queue.get(no_ack=no_ack, fail=False)))

    def read(self, queue):
        """The next message's fields and data."""
        message = self.take(queue)
        assert message.headers["signature"] == self.sign(message.body)
        line, _, data = message.body.partition(b"\n")
        return json.loads(line), data


@contextmanager
def stranger(rabbit, prefix):
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    client = Stranger(rabbit.url, prefix, rabbit.password, loop)
    try:
        yield client
    finally:
        client.do(client.connection.close())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
