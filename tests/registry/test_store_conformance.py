"""What every store must do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from distrib.errors import UsageError
from distrib.registry.store import Draft
from support.waiting import wait_for

HOUR = 3600 * 10**6


@pytest.fixture
def store(open_store):
    return open_store()


def draft(key, body=b'"x"', topic="/t/", **options):
    return Draft([topic], key, body, **options)


def keys(store, topic="/t/", **options):
    return [message.key for message in store.read(topic, **options)]


def test_messages_come_back_in_the_byte_order_of_their_keys(store):
    store.put([draft(key) for key in ("b", "Z", "a", "_", "é", "a-")])
    assert keys(store) == ["Z", "_", "a", "a-", "b", "é"]
    assert keys(store, after="a", limit=2) == ["a-", "b"]
    assert keys(store, key="b") == ["b"]
    assert keys(store, key="c") == []


def test_a_key_that_is_put_again_is_replaced(store):
    store.put([draft("k", b"1", kill=True)])
    assert store.read("/t/")[0].kill
    store.put([draft("k", b"2")])
    assert [(it.body, it.kill) for it in store.read("/t/")] == [(b"2", False)]


def test_text_that_looks_like_sql_stays_text(store):
    key, body = "'; -- %s %(x)s $1 ?", '"\\u0000 \\\\ \' ☃ %s"'.encode()
    store.put([draft(key, body)])
    assert [(it.key, it.body) for it in store.read("/t/")] == [(key, body)]


def test_registers_and_topics_do_not_see_each_other(open_store):
    one, other = open_store("one"), open_store("other")
    one.put([Draft(["/t/", "/t/sub/"], "k", b"1")])
    other.put([draft("mine")])
    assert (keys(one), keys(one, "/t/sub/"), keys(other)) == (["k"], ["k"], ["mine"])


def test_an_expired_message_is_not_read_and_takes_no_place_in_the_limit(store):
    now = store.now()
    store.put([draft("a", expires_at=now - HOUR), draft("b", expires_at=now + HOUR), draft("c")])
    assert keys(store, limit=2) == ["b", "c"]
    store.prune()
    assert store.prune() == 0
    assert keys(store) == ["b", "c"]


def test_a_delayed_message_is_read_once_its_time_has_come(store, store_url):
    if store_url.startswith("modx+file"):
        with pytest.raises(UsageError, match="cannot hold a delay"):
            store.put([draft("now"), draft("later", ready_at=store.now() + HOUR)])
        assert keys(store) == []
        return
    soon = store.now() + 1_000_000
    store.put([draft("later", ready_at=store.now() + HOUR), draft("soon", ready_at=soon)])
    assert wait_for(lambda: keys(store)) == ["soon"]
    assert store.now() >= soon - 50_000


def test_a_message_that_was_replaced_since_it_was_read_is_not_removed(store):
    store.put([draft("a", b"1"), draft("b", b"1")])
    seen = store.read("/t/")
    store.put([draft("a", b"2")])
    assert [it.key for it in store.remove(seen)] == ["b"]
    assert [it.body for it in store.read("/t/")] == [b"2"]


def test_of_many_who_remove_a_message_one_gets_it(open_store):
    store = open_store()
    store.put([draft(f"k{number:03}") for number in range(60)])
    seen = store.read("/t/")
    with ThreadPoolExecutor(6) as pool:
        shares = pool.map(lambda rival: rival.remove(seen), [open_store() for _ in range(6)])
        assert sorted(it.key for share in shares for it in share) == [it.key for it in seen]


def test_a_claim_hides_a_message_from_others_until_it_is_released(store):
    store.put([draft("k")])
    (seen,) = store.read("/t/")
    claimed = store.claim(seen, "me", store.now() + HOUR)
    assert claimed
    assert store.claim(seen, "rival", store.now() + HOUR) is None
    assert (keys(store), store.remove([seen])) == ([], [])
    assert store.release(claimed, 0)
    assert keys(store) == ["k"]


def test_a_claim_that_runs_out_passes_to_the_next_reader(store):
    store.put([draft("k")])
    first = store.claim(store.read("/t/")[0], "slow", store.now() + 1000)
    (again,) = wait_for(lambda: store.read("/t/"))
    second = store.claim(again, "next", store.now() + HOUR)
    assert store.remove([first]) == []
    assert store.remove([second]) == [second]


def test_a_message_that_was_sent_again_unchanged_is_a_new_one(store):
    store.put([draft("k")])
    seen = store.read("/t/")
    store.put([draft("k")])
    assert store.remove(seen) == []
    assert keys(store) == ["k"]


def test_claims_are_counted_until_the_message_is_replaced(store):
    store.put([draft("k")])
    for attempt in 1, 2:
        claimed = store.claim(store.read("/t/")[0], f"owner{attempt}", store.now() + HOUR)
        assert claimed.attempts == attempt
        assert store.release(claimed, 0)
        assert not store.release(claimed, 0)
    claimed = store.claim(store.read("/t/")[0], "last", store.now() + HOUR)
    store.put([draft("k", b"2")])
    assert store.remove([claimed]) == []
    assert [(it.body, it.attempts) for it in store.read("/t/")] == [(b"2", 0)]


def test_a_large_topic_is_read_to_its_end_while_another_client_writes(open_store):
    reader, writer = open_store(), open_store()
    sent = [f"{'aB_'[number % 3]}{number:04}" for number in range(1200)]
    writer.put([draft(key) for key in sent])
    assert keys(reader, limit=700) == sorted(sent)[:700]
    writer.put([draft("0 first"), draft("z last")])
    writer.remove(writer.read("/t/", key=sent.pop()))
    assert keys(reader, limit=2000) == ["0 first", *sorted(sent), "z last"]
