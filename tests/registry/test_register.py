"""A register's behaviour, which is the same on every store."""

import pytest

from distrib import Registry, UsageError
from support.waiting import wait_for


@pytest.fixture
def food(registry):
    return reader(registry, "/beer/")


def reader(registry, *topics, name="food"):
    register = registry.register(name)
    for topic in topics:
        register.subscribe(topic)
    return register


def poll(register, **options):
    return register.read(poll_limit=1, **options)


def test_registers_and_topics_are_apart(registry, food, tmp_path):
    elsewhere = registry.register("food", f"sqlite:///{tmp_path}/elsewhere.db")
    assert food.connect() and elsewhere.connect()
    elsewhere.send("/beer/", "another store")
    registry.register("drink").send("/beer/", "another register")
    food.send("/beer/dark/", "a subtopic")
    food.send("/beer/", "mine")
    assert poll(food) == ["mine"]
    assert poll(reader(registry, "/beer/", name="drink")) == ["another register"]
    elsewhere.subscribe("/beer/")
    assert poll(elsewhere) == ["another store"]


def test_subscriptions(food):
    food.subscribe("dark")
    assert (food.subscriptions, food.current_topic) == (["/beer/", "/beer/dark/"], "/beer/dark/")
    food.send("", "stout")
    food.send("strong", "porter")
    food.send("/beer/", "lager")
    assert poll(food) == ["lager", "stout"]

    food.send("/beer/dark/", "left")
    assert food.unsubscribe("dark") and not food.unsubscribe("/wine/")
    food.subscribe("/beer/dark/strong/")
    assert poll(food) == ["porter"]


def test_lists_mappings_and_single_messages(food):
    assert len(food.send("/beer/", list(range(30)))) == 30
    assert poll(food) == [0, 1, 2, 3, 4]
    assert poll(food, msg_limit=0) == list(range(5, 30))

    food.send("/beer/", {"b": "old", "c": [1, {"x": None}], "a": 1})
    food.send("/beer/", {"b": "new"})
    expected = [("a", 1), ("b", "new"), ("c", [1, {"x": None}])]
    assert list(poll(food, include_keys=True, remove_read=False).items()) == expected
    assert poll(food) == [body for _, body in expected]

    bodies = [False, 0, "", None, 1.5, "007", "пиво '\\\0"]
    for body in bodies:  # within one second, and none overwrites another
        food.send("/beer/", body)
    assert repr(poll(food, msg_limit=0)) == repr(bodies)
    assert food.send("/beer/", []) == poll(food) == []


def test_activation_token(registry):
    registry.register("food").send("/activate/", {"ann": "secret", "bob": "other"}, ttl="1h")
    ann = reader(registry, "/activate/ann")
    assert poll(ann) == ["secret"]
    assert poll(ann) == []

    guest = registry.register("food")
    with pytest.raises(UsageError, match="not empty"):
        guest.subscribe("/activate/", key="")
    guest.subscribe("/activate/", key="bob")
    assert poll(guest) == ["other"]
    assert guest.unsubscribe("/activate/", key="bob") and not guest.subscriptions


def test_delay_and_ttl(registry, food, store_url):
    food.send("/beer/", {f"a{n}": "expires" for n in range(6)}, ttl=1)
    food.send("/beer/", {"d": "stays"}, ttl="1h")
    if store_url.startswith("modx+file"):  # refused, not ignored
        with pytest.raises(UsageError, match="cannot hold a delay"):
            food.send("/beer/", {"b": "tomorrow"}, delay="1d")
    else:
        food.send("/beer/", {"b": "tomorrow"}, delay="1d")
        food.send("/beer/", {"c": "soon"}, delay=1)
        assert reader(registry, "/beer/c").read(msg_limit=1) == ["soon"]
    # With a limit of one: what has expired or is delayed does not count against it.
    wait_for(lambda: poll(food, msg_limit=1, remove_read=False) == ["stays"])
    assert poll(food) == ["stays"]


def test_kill_ends_a_read(registry):
    food = reader(registry, "/beer/", "/wine/")
    food.send("/beer/", "before")
    food.send("/beer/", "last", kill=True)
    food.send("/beer/", "after")
    food.send("/wine/", "wine", kill=True)
    assert food.read(time_limit=0, remove_read=False) == ["before", "last"]
    assert food.read(time_limit=0) == ["before", "last"]
    assert [it.body for it in food.follow()] == ["after", "wine"]


def test_limits_end_a_read_that_keeps_each_message_once(food):
    food.send("/beer/", ["a", "b"])
    food.subscribe(f"/beer/{food.send('/beer/', 'c')[0]}")
    for limit in {"time_limit": 0.1}, {"poll_limit": 3, "poll_interval": 0.05, "time_limit": 0}:
        assert food.read(remove_read=False, **limit) == ["a", "b", "c"]
    assert food.read(msg_limit=3, time_limit=0) == ["a", "b", "c"]


def test_nothing_is_removed_that_is_not_returned(registry):
    food = reader(registry, "/beer/", "/wine/")
    food.send("/beer/", {"a": "beer"})
    food.send("/wine/", {"a": "wine", "b": 2, "c": 3, "d": 4})
    assert poll(food, include_keys=True, msg_limit=2) == {"a": "beer", "b": 2}
    stream = food.follow()
    assert next(stream).body == "wine"
    stream.close()
    assert poll(food) == [3, 4]


def test_take_ack_and_reject(food):
    assert food.take() is None
    food.send("/beer/", ["a", "b", "c"])
    a, b, c = food.take(), food.take(), food.take()
    assert (a.topic, a.body, b.body, c.body) == ("/beer/", "a", "b", "c")
    assert food.take() is None and poll(food) == []
    assert a.extend("1h") and a.ack() and not a.ack()
    assert c.reject(requeue=False) and b.reject()

    with pytest.raises(KeyError), food.take() as again:
        raise KeyError
    assert (again.key, again.attempts) == (b.key, 2)
    with food.take() as last:
        assert (last.body, last.attempts) == ("b", 3)
    food.send("/beer/", "d")
    assert food.take().reject(delay="1h")
    assert poll(food) == []


def test_a_lapsed_lease_passes_the_message_on(food):
    food.send("/beer/", ["a", "b", "c"])
    slow = [food.take(lease=60) for _ in range(3)]
    assert all(it.extend(0.05) for it in slow)
    second = [food.take(wait=30) for _ in range(3)]
    assert sorted(it.body for it in second) == ["a", "b", "c"]
    assert (slow[0].ack(), slow[1].reject(), slow[2].extend(60)) == (False, False, False)
    assert all(it.ack() for it in second)


def test_an_ack_spares_the_message_that_replaced_it(food):
    food.send("/beer/", {"k": "old"})
    taken = food.take()
    food.send("/beer/", {"k": "new"})
    assert not taken.ack()
    assert poll(food) == ["new"]


def test_a_bulk_removal_spares_what_has_changed_since_it_was_read(food):
    food.send("/beer/", {f"k{n:02}": "old" for n in range(20)})
    seen = food.store.read("/beer/")
    taken = food.take()
    food.send("/beer/", {"k07": "new"})
    assert food.store.remove(seen) == seen[1:7] + seen[8:]
    assert food.store.remove(seen) == []
    assert taken.ack() and poll(food) == ["new"]


def test_bad_input_is_refused_and_writes_nothing(registry, food):
    for cause, call in [
        ("no topic", lambda: food.send("/beer/../x/", 1)),
        ("512 bytes", lambda: food.subscribe(f"/{'x' * 600}/")),
        ("1 MiB", lambda: food.send("/beer/", ["fine", "x" * 2**20])),
        ("JSON", lambda: food.send("/beer/", ["fine", object()])),
        ("nan", lambda: food.send("/beer/", float("nan"))),
        ("a key must be", lambda: food.send("/beer/", {"a": 1, None: 2})),
        ("same spelling", lambda: food.send("/beer/", {1: 1, "1": 2})),
        ("not a duration", lambda: food.send("/beer/", 1, ttl=-1)),
        ("expire before", lambda: food.send("/beer/", 1, ttl=5, delay=9)),
        ("msg_limit", lambda: food.read(msg_limit=-1)),
        ("lease", lambda: food.take(lease=0)),
        ("subscribe", lambda: registry.register("food").read()),
        ("64 bytes", lambda: registry.register("x" * 65)),
        ("takes a URL", lambda: Registry(None)),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
    assert poll(food) == []
