"""The app that each Celery worker runs. It imports nothing else, to keep the worker lean."""

import os
import shutil
import subprocess

from celery import Celery
from celery.worker.control import control_command

app = Celery()


@control_command(name="clearCache")
def clear_cache(state):
    for folder in os.listdir("cache"):
        shutil.rmtree(f"cache/{folder}")
    return {"ok": "cleared"}


@control_command(name="true")
def run_true(state):
    subprocess.run(["/bin/true"], capture_output=True, check=True)
    return {"ok": "ran"}
