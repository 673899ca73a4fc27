"""`make bench`: the simulator, the webhooks and the controllers against their targets. Exits 1 on a miss."""

from benchmarks import admission, reconcile, scale
from benchmarks.figure import conclude

conclude([*scale.figures(), *admission.figures(), *reconcile.figures()])
