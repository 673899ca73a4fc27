import subprocess
import sys

# In a process of its own, as tending freezes the collector's view of everything.
LITTERING = """
import gc, weakref
from simulator import memory

class Cycle:
    def __init__(self):
        self.me = self

gc.disable()
tender, kept, left = memory.MemoryTender(), [], []
for batch in range(memory.SCAN_ONE_IN + 2):
    if batch:
        litter = [weakref.ref(Cycle()) for _ in range(memory.LITTLE_GARBAGE)]
    kept.append([[] for _ in range(memory.BATCH + 1000)])
    tender.tend()
    if batch:
        left.append(any(ref() for ref in litter))
print(left[-2:], sum(map(len, kept)) > memory.BATCH)
"""


def test_a_run_that_starts_to_leave_garbage_has_every_batch_scanned_again():
    done = subprocess.run([sys.executable, "-c", LITTERING], capture_output=True, text=True, check=True)
    assert done.stdout == "[False, False] True\n"
