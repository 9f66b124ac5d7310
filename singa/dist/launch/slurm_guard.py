"""A program that cancels its Slurm step if the step has lost a task. It ends with its input.

It is a process of its own since MPI_Init holds the GIL. Its argument is how many seconds Slurm may
still need to launch the step, for a node that has yet to begin looks like one that has finished.
"""

import os
import select
import subprocess
import sys
import time


def _census(step: str) -> tuple[int, str] | None:
    """How many tasks are running, and on which nodes. None if Slurm cannot tell."""
    command = ["sstat", "--noheader", "--parsable2", "--format=NTasks,Nodelist", "--jobs", step]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    if not answer.stdout and not answer.stderr:  # Some node does not have the step.
        return 0, ""
    count, _, nodes = answer.stdout.strip().partition("|")
    return (int(count), nodes) if count.isdecimal() and int(count) else None


def _guard(launch_seconds: float) -> None:
    step = os.environ["SLURM_JOB_ID"] + "." + os.environ["SLURM_STEP_ID"]
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    launched, was_short = time.monotonic() + launch_seconds, False
    pause = 1 + rank  # The ranks take turns, so that Slurm is asked about once a second.
    while not select.select([sys.stdin], [], [], pause)[0]:
        running, nodes = _census(step) or (size, "")
        if nodes == os.environ["SLURM_STEP_NODELIST"]:
            launched = 0
        short = running < size and time.monotonic() > launched
        if short and was_short:
            lost = f"{size - running} of its {size} tasks" if running else "all the tasks of a node"
            print(f"singa: cancelling step {step}, which has lost {lost}", file=sys.stderr)
            time.sleep(0.2)  # For srun to pass that on.
            subprocess.run(["scancel", "--signal=KILL", step], check=False)
            return
        was_short, pause = short, 1 if short else size


if __name__ == "__main__":
    _guard(float(sys.argv[1]))
