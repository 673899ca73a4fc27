import asyncio

import pytest

from fakes.apiserver.server import LATENCY_SECONDS
from gpuplane.api.core import NAMESPACE
from gpuplane.kube.errors import ApiError, api_error
from gpuplane.kube.pacing import GATHER_SECONDS


async def test_a_burst_goes_at_once_and_the_rest_at_the_set_rate(connect):
    client = connect()[0].limited(qps=10, burst=5)
    loop = asyncio.get_running_loop()

    async def sent_at():
        await client.get(NAMESPACE, "default")
        return loop.time() - LATENCY_SECONDS

    assert await asyncio.gather(*(sent_at() for _ in range(8))) == pytest.approx(
        [0] * 5 + [GATHER_SECONDS + due for due in (0.1, 0.2, 0.3)]
    )


async def test_too_many_requests_is_retried_after_the_time_given(connect):
    client, transport = connect()
    transport.fail_next(api_error(429, "TooManyRequests", "later", retry_after=7))
    await client.get(NAMESPACE, "default")
    assert asyncio.get_running_loop().time() == pytest.approx(7 + 2 * LATENCY_SECONDS)


async def test_endless_throttling_reaches_the_caller(connect):
    client, transport = connect()
    for _ in range(20):
        transport.fail_next(api_error(429, "TooManyRequests", "later"))
    with pytest.raises(ApiError, match="later"):
        await client.get(NAMESPACE, "default")
