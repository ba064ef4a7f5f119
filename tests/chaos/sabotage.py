"""Bugs to plant in agents, senders and workers, to show that the checker finds them."""

import sys
from itertools import count


def skip_runs():
    from distrib.handlers import Outcome
    from distrib.handlers.kinds.run import Run

    run, calls = Run.run, count(1)
    Run.run = lambda self, job: run(self, job) if next(calls) % 5 else Outcome(exit_code=0)


def rerun_after_a_crash():
    from distrib.daemon.pipeline.admission import Admission

    Admission.recall = Admission._cannot_resume = lambda *_: False


def jump_the_lane():
    from distrib.daemon.pipeline.lanes import Lanes

    start_next = Lanes._start_next

    def newest_first(self, lane, queue):
        queue.move_to_end(next(reversed(queue)), last=False)
        start_next(self, lane, queue)

    Lanes._start_next = newest_first


def drop_messages():
    from distrib.daemon.sources.inbox import InboxSource

    accept, calls = InboxSource.accept, count(1)

    def accept_most(self, verdict):
        if verdict.delivery.name == "mail" and not next(calls) % 5:
            self._store.messages.remove(verdict.delivery.message)
        else:
            accept(self, verdict)

    InboxSource.accept = accept_most


def ignore_the_silent():
    from distrib.fleet.model import reports

    reports._exit_code = lambda counted, _: int(
        any(it.status != "ok" and not it.pending for it in counted)
    )


def forgive_missed_clears():
    from distrib.daemon.sources.on_join import OnJoinSource

    OnJoinSource._make_up_for = lambda *_: None


def leave_out_the_lost():
    from distrib.fleet.model.instances import Instance

    Instance.is_gone = property(lambda self: self.lapsed)


def order_by_the_clock():
    from distrib.fleet.send.ordering import SendTimes

    SendTimes.next = lambda self, is_task: self._store.now()


def overlook_rewinds():
    from distrib.daemon.node.registrar import Registrar

    Registrar._has_gone_back = lambda *_: None


def start_batches_unclaimed():
    from distrib.daemon.sources.queues import QueueSource

    claim = QueueSource.claim
    QueueSource.claim = lambda self, it, now: bool(self._batch.waiting) or claim(self, it, now)


def keep_raced_fills():
    from distrib.cache.store import EntryTable

    keep = EntryTable.keep
    EntryTable.keep = lambda self, key, value, _, *rest: keep(self, key, value, self.token(), *rest)


def ignore_the_lease():
    from distrib.cache.reader import Reader

    start = Reader.__init__
    Reader.__init__ = lambda self, path, _: start(self, path, stale_for=3600)


BUGS = {
    bug.__name__: bug
    for bug in (
        skip_runs,
        rerun_after_a_crash,
        jump_the_lane,
        drop_messages,
        ignore_the_silent,
        forgive_missed_clears,
        leave_out_the_lost,
        order_by_the_clock,
        overlook_rewinds,
        start_batches_unclaimed,
        keep_raced_fills,
        ignore_the_lease,
    )
}


def apply(names):
    for name in names.split():
        BUGS[name]()


def prefix(names):
    """To go before `python -m distrib …`."""
    return [sys.executable, "-P", __file__, names] if names else []


if __name__ == "__main__":
    from distrib.cli import main

    apply(sys.argv[1])
    del sys.argv[1:5]
    main()
