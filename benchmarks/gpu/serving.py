"""The whole engine on the device, through the local executor, beside stock diffusers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.gpu.bench import Bench, levels
from benchmarks.gpu.parity import stock_pixels, stock_reference
from engine import Engine


def engine(bench: Bench) -> None:
    """Requests pass admission, the store, the scheduler and three pools, alone and together."""
    arguments, seeds = bench.arguments(), list(range(bench.settings.batch))
    pipeline = bench.stock()
    expected, stock_batch_error = stock_reference(bench, pipeline)
    stock_seconds = bench.seconds(lambda: [stock_pixels(pipeline, arguments, [s]) for s in seeds])
    pipeline = None
    bench.unload()

    # The parity check has already spent the time to measure a batch size.
    served = Engine(
        bench.folder, executor="local", device=bench.settings.device, batch_tokens=2**30
    )
    with served, ThreadPoolExecutor(len(seeds)) as clients:

        def generate(seed: int) -> np.ndarray:
            [output] = served.generate(**arguments, seed=seed).outputs
            pixels: np.ndarray = np.asarray(output.image) / 255
            return pixels

        alone = levels(generate(0), expected[0])
        together = levels(np.stack(list(clients.map(generate, seeds))), expected)
        seconds = bench.seconds(lambda: list(clients.map(generate, seeds)))
        workers = served.status()["workers"]

    errors = {"alone": alone, "together": together, "stock_batched": stock_batch_error}
    bench.note(error_of_255=errors, images_to_stock=round(stock_seconds / seconds, 2))
    # A file has eight bits, which adds up to half a level to each error.
    bench.expect(
        alone <= 1.5 and together <= max(1, 2 * stock_batch_error) + 0.5, "not the stock image"
    )
    devices = {worker["device"].partition(":")[0] for worker in workers}
    bench.expect(devices == {bench.device.type}, f"its workers are on {sorted(devices)}")
    bench.expect(not any(worker["restarts"] for worker in workers), "a worker was replaced")
