"""`elf.Worker` in processes that join, leave, freeze and die."""

import os
import signal
import threading

import pytest
import torch

import elf
from support.batches import member, next_batch
from support.devices import also_on_fake_nccl
from support.harness import DEADLINE, await_go, freeze, is_evicted, kill, leave, pause, wait_until


def execute(variable, values, device):
    """What an asynchronous operation puts in its destination. It must leave its source alone, and call `done`."""
    src, done = torch.tensor(values, dtype=torch.float32, device=device), threading.Event()
    dst = torch.zeros_like(src)
    future = variable.execute_async(src, dst, done=done.set)
    assert done.wait(DEADLINE) and future.result() is dst
    assert src.tolist() == values
    return dst.tolist()


def alone(actor):
    with elf.create_controller() as controller, elf.Worker(controller, device=actor.device) as worker:
        broadcast, allreduce = worker.add_global_variable("var1"), worker.add_weight_variable("var1")
        worker.commit_and_join()
        assert worker.begin_batch() == (True, False, 0)
        return execute(allreduce, [140, 114, 91, 178], actor.device), execute(broadcast, [10, 8, 36, 254], actor.device)


def test_one_worker_with_two_variables_of_one_name(any_cluster):
    assert any_cluster.spawn(alone).result() == ([140, 114, 91, 178], [10, 8, 36, 254])


def second(actor, address=None):
    received = []
    with elf.Worker(address, device=actor.device) as worker:
        broadcast, allreduce = worker.add_variable("var1", "global"), worker.add_variable("var1", "weight")
        worker.commit_and_join()
        while (batch := worker.begin_batch()).should_continue:
            if batch.needs_broadcast:
                received.append(execute(broadcast, [9700, 800, 4900, 7202], actor.device))
            received.append(execute(allreduce, [100, 200, 300, 400], actor.device))
            worker.leave()
    return received


def first(actor, with_thread):
    thread = threading.Thread(target=lambda: actor.tell("second", second(actor)))
    sums = []
    with elf.Worker(device=actor.device) as worker:
        broadcast, allreduce = worker.add_global_variable("var1"), worker.add_weight_variable("var1")
        worker.commit_and_join()
        assert [worker.begin_batch(), worker.begin_batch()] == [(True, False, 0), (True, False, 1)]
        if with_thread:
            thread.start()
        actor.at("alone", 0, worker)
        while not sums or worker.world_size > 1:
            if worker.begin_batch().needs_broadcast:
                execute(broadcast, [26, 83, 62, 30], actor.device)
            sums.append(execute(allreduce, [61, 48, 81, 76], actor.device))
    if with_thread:
        thread.join()
    return sums


def assert_met(sums, received):
    assert received == [[26, 83, 62, 30], *sums[:-1]]
    assert sums == [[161, 248, 381, 476]] * (len(sums) - 1) + [[61, 48, 81, 76]]
    assert len(sums) > 1


def test_a_second_worker_joins_as_a_thread_and_leaves(cluster):
    a = cluster.spawn(first, True, script={("alone", 0): await_go})
    assert_met(a.result(), a.told("second")[0])
    assert not cluster.events("recovery")


@also_on_fake_nccl
def test_a_second_worker_joins_as_a_process_and_leaves(any_cluster):
    a = any_cluster.spawn(first, False, script={("alone", 0): await_go})
    a.reached("alone", 0)
    b = any_cluster.spawn(second)
    assert_met(a.result(), b.result())
    assert not any_cluster.events("recovery")


def add_shards(actor, steps=12, **options):
    """Its state is a list of the shards done, held twice: by broadcast, and by `checkpoint`."""
    done = []
    with elf.Worker(device=actor.device, **options) as worker:
        worker.commit_and_join()
        while (batch := worker.begin_batch()).should_continue and worker.step < steps:
            assert batch.shard_number == (worker.shards[0] if worker.shards else -1)
            actor.tell("batch", (worker.step, worker.world_size, batch.needs_broadcast))
            try:
                actor.at("before", worker.step, worker)
                if batch.needs_broadcast:
                    done = worker.broadcast(done)
                version, kept = worker.load_checkpoint()
                assert version == worker.step and (kept["done"].tolist() if version else []) == done
                assert kept is None or kept["done"].device == actor.device
                shards, _ = worker.allgather_v(torch.tensor(worker.shards, dtype=torch.int64, device=actor.device))
                worker.checkpoint({"done": torch.cat([shards.new_tensor(done), shards])})
                actor.at("inside", worker.step, worker)
                if worker.end_batch():
                    done += shards.tolist()
                    actor.at("committed", worker.step, worker)
            except (elf.CollectiveError, elf.Evicted) as error:
                actor.tell("lost", type(error))
        return done, worker.finish()


def assert_each_shard_once(workers, count=None):
    results = [worker.result() for worker in workers]
    assert all(done == list(range(count or len(results[0][0]))) and len(done) >= 12 for done, _ in results)
    assert sum(leads for _, leads in results) == 1


@pytest.mark.parametrize("shards_per_batch", [None, 2, 5])
@also_on_fake_nccl
def test_shards_and_checkpoints_through_kills_and_a_join(any_cluster, shards_per_batch):
    hold = {("committed", 4): await_go}
    scripts = [{("inside", 2): kill}, hold | {("committed", 8): kill}, hold]
    *_, c = any_cluster.start(add_shards, scripts, shards_per_batch=shards_per_batch)
    c.reached("committed", 4)
    d = any_cluster.spawn(add_shards, shards_per_batch=shards_per_batch)
    c.result()
    batches = {step: (size, needs_broadcast) for step, size, needs_broadcast in c.told("batch")}
    # Batch 8 is done again if only the member that died had committed it.
    sizes = [3, 3, 2, 2, 2, 2, 3, 3, batches[8][0], 2, 2, 2]
    assert batches == {step: (size, step in (0, 6)) for step, size in enumerate(sizes)}
    assert_each_shard_once([c, d], 12 * shards_per_batch if shards_per_batch else sum(sizes))


def test_the_others_go_on_if_rank_0_dies_in_the_first_batch(cluster):
    _, b, c = cluster.start(add_shards, [{("inside", 0): kill}, {}, {}])
    assert_each_shard_once([b, c], 24)
    assert b.told("batch")[:3] == [(0, 3, True), (0, 2, True), (1, 2, False)]


def test_a_joiner_whose_first_batch_is_lost_joins_again(cluster):
    hold = {("committed", 1): await_go}
    a, _ = cluster.start(add_shards, [hold | {("committed", 3): await_go}, hold | {("inside", 3): kill}])
    a.reached("committed", 1)
    c = cluster.spawn(add_shards)
    assert_each_shard_once([a, c])
    assert c.told("batch")[:2] == [(3, 3, True), (5, 2, True)]


def freeze_until_evicted(actor, worker):
    freeze(actor, worker)
    wait_until(lambda: is_evicted(worker), "the news")


def test_a_frozen_worker_is_evicted_and_comes_back_without_state(make_cluster):
    cluster = make_cluster(lease=2)
    a, b = cluster.start(add_shards, [{("committed", 4): await_go}, {("inside", 2): freeze_until_evicted}])
    a.reached("committed", 4)
    b.signal(signal.SIGCONT)
    assert_each_shard_once([a, b])
    assert b.told("lost") == [elf.Evicted]
    assert b.told("batch")[2:4] == [(2, 2, False), (6, 2, True)]


def leave_from_a_thread(actor, worker):
    threading.Thread(target=worker.leave).start()
    await_go(actor, worker)


def leave_from_a_signal_handler(actor, worker):
    signal.signal(signal.SIGUSR1, lambda *_: worker.leave())
    with worker._session._membership._lock:  # a signal may come at the worst moment
        os.kill(os.getpid(), signal.SIGUSR1)
    await_go(actor, worker)


@pytest.mark.parametrize("action", [leave, leave_from_a_thread, leave_from_a_signal_handler])
def test_a_leave_loses_no_batch(cluster, action):
    a, b = cluster.start(add_shards, [{("before", 3): action}, {("before", 3): await_go}])
    assert a.result() == (list(range(8)), False)
    assert_each_shard_once([b], 16)
    assert not cluster.events("recovery", "failure")


def test_one_members_finish_ends_the_job_for_all(cluster):
    def spawn(steps):
        return cluster.spawn(add_shards, steps=steps, initial_workers=3)

    workers = [spawn(99), spawn(99), spawn(12)]
    assert_each_shard_once(workers, 36)
    assert cluster.spawn(add_shards).result() == ([], False)


def test_an_exception_is_reported_and_its_batch_is_not_committed(cluster):
    a, b = cluster.start(add_shards, [{}, {("inside", 2): divide_by_zero}])
    assert isinstance(b.error(), ZeroDivisionError)
    assert_each_shard_once([a], 14)
    assert "ZeroDivisionError" in cluster.events("failure")[0].reason


def divide_by_zero(actor, worker):
    return 1 / 0


def close_in_a_batch(actor):
    with member(actor) as worker:
        next_batch(worker)
        worker.barrier()
        if actor.at("last", 0, worker):
            committed = worker.end_batch()
            while worker.begin_batch().should_continue and worker.world_size > 1:
                pass
            return committed, worker.world_size
    return None


def stay(actor, worker):
    return True


def test_members_that_all_close_at_once_do_not_wait_for_each_other(any_cluster):
    for worker in any_cluster.start(close_in_a_batch, [{}] * 3):
        worker.result()
        assert "without a hand-over" not in worker.output
    assert not any_cluster.events("failure")


def test_a_member_that_closes_leaves_the_others_their_batch(cluster):
    a, b = cluster.start(close_in_a_batch, [{}, {("last", 0): stay}])
    assert b.result() == (True, 1)
    a.result()
    assert not cluster.events("failure")


def test_close_does_not_wait_for_a_member_that_is_stuck(cluster):
    a, b = cluster.start(close_in_a_batch, [{}, {("last", 0): pause}])
    a.result()
    assert b.alive


def run_in_order(actor):
    plan = elf.testing.FaultPlan().on("allreduce", rank=1, outcomes=[True, True, True, False])
    with elf.Worker(device=actor.device, faults=plan) as worker:
        total, copy = worker.add_weight_variable("total"), worker.add_global_variable("copy")
        worker.commit_and_join()
        worker.begin_batch()
        order = []
        with torch.cuda.stream(torch.cuda.Stream() if actor.device.type == "cuda" else None):
            x, y, z = torch.zeros(3, 100_000, device=actor.device)
            if x.is_cuda:
                torch.cuda._sleep(200_000_000)  # so that x is not ready yet
            x += worker.rank + 1
            actor.at("late", 0)
            futures = [
                total.execute_async(x, y, lambda: order.append(0)),
                total.execute_async(y, z, lambda: order.append(1)),
                copy.execute_async(x, done=lambda: order.append(2)),
            ]
            assert not futures[-1].cancel()
            actor.tell("started")
            assert total.execute(z) is z
            assert [each.unique().tolist() for each in (x, y, z)] == [[1], [3], [12]]
        assert order == [0, 1, 2] and all(future.done() for future in futures)
        futures = [total.execute_async(each, done=lambda: order.append("failed")) for each in (x, y)]
        assert not worker.end_batch()
        assert order[3:] == ["failed"] * 2
        worker.begin_batch()
        assert total.execute_async(torch.ones(1)).result() == 2
        return [future.exception(0) for future in futures]


@also_on_fake_nccl
def test_asynchronous_operations_run_in_order_and_call_done_on_failure_too(any_cluster):
    a, b = any_cluster.start(run_in_order, [{}, {("late", 0): pause}])
    a.wait_for("started")
    b.resume()
    for error in a.result() + b.result():
        assert isinstance(error, elf.CollectiveError) and "scripted" in str(error)


def come_and_go(actor):
    """Threads and descriptors after each of several jobs of two workers."""

    def work(controller):
        with elf.Worker(controller, initial_workers=2) as worker:
            total = worker.add_weight_variable("total")
            worker.commit_and_join()
            worker.begin_batch()
            assert total.execute_async(torch.ones(1)).result() == 2
            assert worker.allgather_v(torch.ones(1))[1] == [0, 1, 2]

    def job():
        with elf.create_controller() as controller:
            thread = threading.Thread(target=work, args=(controller,))
            thread.start()
            work(controller)
            thread.join()
        assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("elf")]

    def held():
        return threading.active_count() + len(os.listdir("/proc/self/fd"))

    job()  # gRPC keeps a few for the life of the process
    before = held()
    for _ in range(5):
        job()
    return wait_until(lambda: held() <= before, "threads and descriptors to be freed", timeout=30)


def test_close_frees_threads_and_descriptors(cluster):
    assert cluster.spawn(come_and_go).result()
