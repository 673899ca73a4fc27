"""What an operator sees of one of our processes: probes, metrics, its log and its exit status."""

import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families

from testbed.waiting import eventually


async def get(pod, path):
    # In a thread, as the process may need the test's proxy in order to answer.
    return await asyncio.to_thread(pod.get, path)


async def readiness(pod, status, text=""):
    """Wait for this answer from /readyz."""
    answer = None

    async def given():
        nonlocal answer
        pod.program.check()
        answer = await get(pod, "/readyz")
        return answer[0] == status and text in answer[1]

    try:
        await eventually(given)
    except TimeoutError:
        raise AssertionError(f"{pod.name} answers {answer}; its log ends:\n{pod.program.tail()}") from None


async def ready(pod):
    await readiness(pod, 200)
    return pod


async def samples(pod):
    status, text = await get(pod, "/metrics")
    assert status == 200, text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def metric(pod, name, **labels):
    """The sum of the series that have these labels."""
    return sum(s.value for s in await samples(pod) if s.name == name and labels.items() <= s.labels.items())


async def reaches(pod, name, least=1, **labels):
    async def reached():
        return await metric(pod, name, **labels) >= least

    await eventually(reached)


def records(pod):
    """Its log, of which each finished line must be JSON."""
    return [json.loads(line) for line in pod.program.log.read_text().split("\n")[:-1]]


def logged(pod, text):
    return [record for record in records(pod) if text in record["message"]]


def tracebacks(pod):
    return [record["traceback"] for record in records(pod) if "traceback" in record]


def running(pod):
    return pod.program.process.poll() is None


async def exit_status(pod):
    await eventually(lambda: not running(pod))
    return pod.program.process.returncode


async def stop(pod):
    pod.program.process.terminate()
    return await exit_status(pod)
