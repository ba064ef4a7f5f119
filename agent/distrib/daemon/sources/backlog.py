"""The inbox's unanswered messages by lane, so that a long backlog holds up only its own lane."""

from collections import OrderedDict, defaultdict
from itertools import chain, islice

from distrib.daemon.pipeline.delivery import Delivery
from distrib.handlers.defaults import PING
from distrib.registry.store import Message

#: A lane that holds this many commands, or this much of large ones, leaves its later ones in the
#: register. Decoded, they can take twenty times as much memory.
_LANE_COMMANDS = 1000
_LANE_BYTES = 1024 * 1024


class LaneBacklog:
    def __init__(self) -> None:
        #: Those that have been admitted.
        self.held: dict[str, Delivery] = {}
        self.bulk = 0
        #: Those that there is no room for yet, without bodies, and the handler that each names.
        self.postponed: OrderedDict[str, tuple[Message, str]] = OrderedDict()

    @property
    def is_full(self) -> bool:
        return len(self.held) >= _LANE_COMMANDS or self.bulk >= _LANE_BYTES

    @property
    def wants_more(self) -> bool:
        return bool(self.postponed) and not self.is_full and len(self.held) <= _LANE_COMMANDS / 2


class Backlog:
    def __init__(self) -> None:
        #: The lane None is for messages that name no handler.
        self.lanes: dict[str | None, LaneBacklog] = defaultdict(LaneBacklog)
        self._held: dict[str, tuple[Delivery, LaneBacklog]] = {}
        #: How many messages name each handler.
        self.names: dict[str, int] = defaultdict(int)

    def hold(self, delivery: Delivery, lane: LaneBacklog) -> None:
        lane.held[delivery.id], self._held[delivery.id] = delivery, (delivery, lane)
        lane.bulk += delivery.bulk
        self.names[delivery.name] += 1

    def postpone(self, delivery: Delivery, lane: LaneBacklog) -> None:
        delivery.message.body = None
        lane.postponed[delivery.id] = delivery.message, delivery.name
        self.names[delivery.name] += 1

    def find(self, key: str) -> Delivery | None:
        return self._held[key][0] if key in self._held else None

    def has(self, key: str) -> bool:
        return any(key in it.held or key in it.postponed for it in self.lanes.values())

    def ids_for(self, handlers: set[str]) -> list[str]:
        lanes = self.lanes.values()
        return [
            *(key for it in lanes for key, held in it.held.items() if held.name in handlers),
            *(key for it in lanes for key, (_, name) in it.postponed.items() if name in handlers),
        ]

    def release(self, delivery: Delivery) -> LaneBacklog:
        _, lane = self._held.pop(delivery.id)
        del lane.held[delivery.id]
        lane.bulk -= delivery.bulk
        self._uncount(delivery.name)
        return lane

    def wanting_more(self) -> list[LaneBacklog]:
        return [it for it in self.lanes.values() if it.postponed and it.wants_more]

    def drop_postponed(self, key: str) -> None:
        for lane in self.lanes.values():
            if entry := lane.postponed.pop(key, None):
                self._uncount(entry[1])

    def _uncount(self, name: str) -> None:
        self.names[name] -= 1
        if not self.names[name]:
            del self.names[name]

    def span_beside(self, lane: str | None) -> tuple[str, str] | None:
        """The least and the greatest id in the other lanes, but for pings: they change nothing."""
        others = [it for name, it in self.lanes.items() if name not in (lane, PING, None)]
        ends = (chain(islice(it.postponed, 1), islice(reversed(it.postponed), 1)) for it in others)
        keys = [*chain(*(it.held for it in others), *ends)]
        return (min(keys), max(keys)) if keys else None
