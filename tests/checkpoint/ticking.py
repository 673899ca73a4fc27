"""`ticking.py FILE ARGUMENTS...` runs gpuplane, with a thread that keeps appending to the file."""

import os
import signal
import sys
import threading
import time

from fakes.gpu.wire import DOORBELL
from gpuplane.cli.main import main


def tick(descriptor):
    while True:
        os.write(descriptor, b".")
        time.sleep(0.02)


signal.pthread_sigmask(signal.SIG_BLOCK, [DOORBELL])
file = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
threading.Thread(target=tick, args=[file], daemon=True).start()
main()
