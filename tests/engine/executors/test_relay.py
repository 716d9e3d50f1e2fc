"""Calls and answers in batches, on a real Ray."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest
import ray

from engine.executors.executor import WorkerError, WorkerRaised
from engine.executors.ray import relay
from engine.executors.ray.cluster import private_ray
from engine.executors.ray.relay import INLINE_BYTES, ActorClient, Inline, Relay


class Echo(Relay):
    def __init__(self):
        super().__init__()
        self.batches = 0
        relay.BATCHES_PER_STREAM = 3

    async def deliver(self, *batch):
        self.batches += 1
        await super().deliver(*batch)

    async def make(self, size):
        return np.arange(size).astype(np.uint8), self.batches

    async def measure(self, references):
        return None, [len(await reference) for reference in references]

    async def hang(self):
        await asyncio.Future()

    async def die(self):
        os._exit(1)

    async def progress(self):
        yield await asyncio.Future()


@pytest.fixture(scope="module", autouse=True)
def started():
    with private_ray():
        yield


@asynccontextmanager
async def echo():
    async def follow():
        with suppress(WorkerError):
            await anext(client.progress())

    client = ActorClient(ray.remote(num_cpus=0)(Echo).remote())
    following = asyncio.create_task(follow())
    yield client
    following.cancel()
    ray.kill(client.actor)


def test_calls_that_wait_travel_together_and_an_error_reaches_only_its_own():
    async def story():
        async with echo() as client:
            calls = (client.request(Echo.make, size) for size in (1, "two", 3))
            first, error, third = await asyncio.gather(*calls, return_exceptions=True)
            assert isinstance(error, WorkerRaised) and first[1] == third[1] == 1
            assert list(await client.fetch(third[0])) == [0, 1, 2]
            # These outlast several streams.
            assert [(await client.request(Echo.make, 1))[1] for _ in range(8)] == [*range(2, 10)]

    asyncio.run(story())


def test_small_and_large_payloads_outlive_their_worker_whose_death_fails_every_request():
    async def story():
        sizes = [INLINE_BYTES, INLINE_BYTES + 1, 5, 8 * 2**20]
        async with echo() as maker, echo() as taker:
            made = await asyncio.gather(*(maker.request(Echo.make, size) for size in sizes))
            references = [reference for reference, _ in made]
            assert [isinstance(one, Inline) for one in references] == [True, False, True, False]
            maker.send(Echo.die)
            for _ in range(2):
                with pytest.raises(WorkerError):
                    await maker.request(Echo.hang)

            assert (await taker.request(Echo.measure, references))[1] == sizes

    asyncio.run(story())
