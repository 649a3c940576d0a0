#!/usr/bin/env python3
"""Prints the microseconds of a two-party round of asyncio.Barrier, timed as convene-bench does."""

import asyncio
import statistics
import time

BATCH_ROUNDS = 1_000
BATCHES = 15


async def time_batch() -> float:
    barrier = asyncio.Barrier(2)

    async def party() -> None:
        for _ in range(BATCH_ROUNDS):
            await barrier.wait()

    start = time.perf_counter()
    await asyncio.gather(party(), party())
    return 1e6 * (time.perf_counter() - start) / BATCH_ROUNDS


if __name__ == "__main__":
    print(statistics.median(asyncio.run(time_batch()) for _ in range(BATCHES)))
