"""One epoch, in the current folder, of which the first attempt is cut short: `MISHAP` says how."""

import os
import runpy
import signal
import subprocess
import time
from pathlib import Path

from singa import dist

job = runpy.run_path(str(Path(__file__).resolve().with_name("preempted_job.py")))
mishap, attempt = os.environ["MISHAP"], int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def before_step(steps):
    if dist.rank() == 0:
        print(f"<a step of attempt {attempt}>", flush=True)
    if (attempt, steps, dist.rank()) == (0, 20, 1):
        if mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        subprocess.run([*mishap.split(), os.environ["SLURM_JOB_ID"]], check=False)
    if attempt == 0 and steps >= 20:  # Until the signal has come.
        time.sleep(0.3)


job["train"](Path.cwd(), 1, before_step)
