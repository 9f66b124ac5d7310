"""Goes from 4 ranks to 3 to 4: `FOLDER EPOCHS`. The fourth rank has a torchrun agent to itself.

Each size trains for a while, marks that in the folder, and then idles until the job changes.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from singa import dist

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
STAGES = {"first": 4, "second": 3, "last": 4}
stage = next(each for each in STAGES if not (folder / each).exists())


def idle():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # There will be no next step to save at.
    while True:
        dist.barrier()
        time.sleep(0.05)


def before_step(steps):
    if stage != "last" and steps == 40:  # In the middle of an epoch.
        (folder / stage).touch()
        if stage == "first" and os.environ["LOCAL_WORLD_SIZE"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)  # The agent. Its rank must then end itself.
        idle()


if dist.world_size() != STAGES[stage]:  # The other agent has yet to come.
    idle()
job = runpy.run_path(str(Path(__file__).with_name("preempted_job.py")))
job["train"](folder, epochs, before_step)
