"""What distrib's `call` handlers run."""


def noop(number=0):
    pass
