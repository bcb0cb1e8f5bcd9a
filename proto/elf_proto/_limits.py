"""The largest things that the controller accepts."""

MAX_MESSAGE_BYTES = 4 << 20
MAX_NAME_CHARS = 253
MAX_REASON_CHARS = 1000
MAX_LIST_ENTRIES = 128  # of a worker's traits, alerts, puts or open queries, and of a query's keys
MAX_JOBS = 1000
MAX_WORKERS_PER_JOB = 4096
MAX_RENDEZVOUS_BYTES = 64 << 20  # of one generation
MAX_ANSWER_BYTES = 64 << 10  # of keys on a worker's stream, where they could hold up its orders
MAX_STACK_BYTES = 64 << 10  # of a worker's threads other than the one that trains
MAX_EVENTS_PER_JOB = 10_000  # older ones are dropped
MAX_COUNT = 2**62  # of steps, shards and ballots, which leaves room to add to one in SQLite's integers


def name_problem(what: str, name: str) -> str | None:
    """Says what is wrong with the name of a job, worker or host, if anything is."""
    if not name:
        return f"the {what} is empty"
    if len(name) > MAX_NAME_CHARS:
        return f"the {what} has {len(name)} characters; the limit is {MAX_NAME_CHARS}"
    if not name.isprintable():
        return f"the {what} {name!r} has a character that cannot be printed"
    return None
