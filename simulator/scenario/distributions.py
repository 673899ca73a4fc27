"""Lengths of time that are drawn at random."""

import math
from random import Random
from typing import Annotated

from msgspec import Meta

from gpuplane.api.model import Model
from simulator.scenario.durations import MAX_SECONDS, Seconds

_Least = Annotated[Seconds, Meta(description="A shorter draw is raised to this.")]
_Most = Annotated[Seconds, Meta(description="A longer draw is cut to this.")]


class _Distribution(Model, frozen=True, tag_field="distribution"):
    pass


class Exponential(_Distribution, frozen=True, tag="exponential"):
    """As an interval, it gives Poisson arrivals."""

    mean: Annotated[Seconds, Meta(description="The average length.")]
    min: _Least = 0
    max: _Most = MAX_SECONDS


class Uniform(_Distribution, frozen=True, tag="uniform"):
    """Any length between two limits is as likely as any other."""

    max: Annotated[Seconds, Meta(description="The longest.")]
    min: Annotated[Seconds, Meta(description="The shortest.")] = 0


class Lognormal(_Distribution, frozen=True, tag="lognormal"):
    """Many short ones and a few very long ones."""

    median: Annotated[Seconds, Meta(description="Half are shorter than this.")]
    sigma: Annotated[float, Meta(ge=0, le=10, description="The standard deviation of the logarithm.")] = 1
    min: _Least = 0
    max: _Most = MAX_SECONDS


Length = Seconds | Exponential | Uniform | Lognormal


def draw(length: Length, rng: Random) -> float:
    match length:
        case Exponential():
            seconds = length.mean * rng.expovariate(1)
        case Uniform():
            seconds = rng.uniform(length.min, length.max)
        case Lognormal():
            seconds = length.median * math.exp(rng.normalvariate(0, length.sigma))
        case _:
            return length
    # Rounded, so that the last bit of a platform's logarithm does not reach the digest.
    return min(max(round(seconds, 3), length.min), length.max)
