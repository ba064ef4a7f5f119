"""A task that does nothing. It is acknowledged after it has run, and its result is stored."""

from celery import Celery

app = Celery()
app.conf.task_acks_late = True


@app.task(name="noop")
def noop(number):
    pass
