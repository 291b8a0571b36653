"""Offload's copies and waits, on a made-up device that runs its streams in any legal order."""

from collections import deque
from contextlib import contextmanager

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.optim import offload
from launcher.optim.offload import STAGING_BUFFERS, Copy, CopyStreams, Crossing, Host, PinnedMemory
from launcher.optim.update import Slot, Updater
from launcher.options.optimizer import ParameterFacts, parse_optimizer
from launcher.planning import host_memory
from tests.optim.formulas import BATCH, VARIANTS


class Event:
    def __init__(self, device):
        self.device, self.is_done = device, False

    def synchronize(self):
        self.device.run_until(lambda: self.is_done, "the host")


class Stream:
    """A queue of work, and of events to wait for."""

    def __init__(self, device, name):
        self.device, self.name, self.queue = device, name, deque()

    def record_event(self):
        event = Event(self.device)
        self.queue.append(lambda: setattr(event, "is_done", True))
        return event

    def wait_event(self, event):
        if self.device.forgets != (self.name, "event"):
            self.queue.append(event)

    def wait_stream(self, other):
        if self.device.forgets != (self.name, "stream"):
            self.queue.append(other.record_event())

    def can_go_on(self):
        return bool(self.queue) and getattr(self.queue[0], "is_done", True)


class Device(TorchDispatchMode):
    """`torch.cuda`'s streams. Nothing runs until the host waits, and then by `preference`."""

    def __init__(self, preference=(0, 1, 2), forgets=None):
        super().__init__()
        self.streams = [Stream(self, name) for name in ("compute", "down", "up")]
        self.preference, self.forgets = preference, forgets
        self.Stream = iter(self.streams[1:]).__next__
        self.current = self.streams[0]

    def current_stream(self):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        with self:
            yield
        self.current = before

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        target, source, non_blocking = args
        assert operator is torch.ops.aten.copy_.default and non_blocking
        self.current.queue.append(lambda: target.copy_(source))
        return target

    def run_until(self, condition, waiter=None):
        while not condition() and self.forgets != waiter:
            stream = next(self.streams[n] for n in self.preference if self.streams[n].can_go_on())
            if callable(work := stream.queue.popleft()):
                work()

    def finish(self):
        self.run_until(lambda: not any(stream.queue for stream in self.streams), "the test")


def doubles_every_bucket(buckets, preference, forgets=None):
    """Twice: the device makes values, the host doubles them, and the device reads the result."""
    device, seen = Device(preference, forgets), []
    streams, compute = CopyStreams(device), device.current_stream()
    values, staging = torch.zeros(buckets), torch.zeros(STAGING_BUFFERS).split(1)
    pairs = [(staging[n % STAGING_BUFFERS], own) for n, own in enumerate(values.split(1))]
    crossings = [Crossing([Copy(host, own)], [Copy(own, host)]) for host, own in pairs]
    for step in (1, 2):
        compute.queue.append(lambda step=step: values.copy_(torch.arange(buckets) + 100 * step))
        streams.run(crossings, lambda index: pairs[index][0].mul_(2))
        compute.queue.append(lambda: seen.append(values.tolist()))
    device.finish()
    return seen == [[2 * (n + 100 * step) for n in range(buckets)] for step in (1, 2)]


SCHEDULES = st.tuples(st.integers(1, 8), st.permutations(range(3)))


@given(SCHEDULES)
def test_no_order_of_the_streams_changes_the_result(schedule):
    assert doubles_every_bucket(*schedule)


@pytest.mark.parametrize(
    "wait", ["the host", ("down", "stream"), ("down", "event"), ("compute", "stream")]
)
def test_each_wait_is_needed(wait):
    assert find(SCHEDULES, lambda schedule: not doubles_every_bucket(*schedule, forgets=wait))


def test_both_copies_are_under_way_while_the_host_works():
    device, pending = Device(), []
    crossings = [Crossing(*[[Copy(torch.zeros(1), torch.ones(1))]] * 2)] * 5
    CopyStreams(device).run(
        crossings, lambda _: pending.append([bool(each.queue) for each in device.streams[1:]])
    )
    assert pending == [[True, False], *[[True, True]] * 3, [False, True]]


@contextmanager
def unpinned(bucket_size=offload.BUCKET_SIZE, device=None):
    """A machine without an accelerator cannot pin."""
    empty = torch.empty
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", lambda *size, pin_memory=False, **more: empty(*size, **more))
        patch.setattr(torch, "get_device_module", lambda _: device)
        patch.setattr(offload, "BUCKET_SIZE", bucket_size)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("values", [*VARIANTS, {"name": "sgd", "ema_decay": 0.5}], ids=str)
@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(1, 90), min_size=1, max_size=5),
    bucket_size=st.integers(7, 100),
    preference=st.permutations(range(3)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_buckets_give_the_plain_update(values, sizes, bucket_size, preference, dtype):
    options = parse_optimizer(values | {"clip_grad": 1.0, "l2_regularization": 0.01})
    device, results = Device(preference), []
    with unpinned(bucket_size, device):
        for host in (None, Host(torch.device("cpu"))):
            generator = torch.Generator().manual_seed(0)
            weights = [torch.randn(size, generator=generator) for size in sizes]
            slots = [
                Slot(f"p{n}", weight, weight * 0, weight.to(dtype, copy=True), 1 + n % 2, True)
                for n, weight in enumerate(weights)
            ]
            facts = [ParameterFacts(slot.name, slot.weight.shape, "other") for slot in slots]
            updater = Updater(
                slots, options, global_batch_size=BATCH, all_parameters=facts, host=host
            )
            for _ in range(3):
                for slot in slots:
                    slot.grad.normal_(generator=generator)
                updater.step(0.01, 0.5)
                device.finish()
            assert all(slot.model_weight.equal(slot.weight.to(dtype)) for slot in slots)
            results.append([weights, updater.state])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=12))
def test_pinned_tensors_do_not_overlap_and_lie_in_slabs_that_torch_will_not_round(sizes):
    with unpinned():
        memory = PinnedMemory()
        tensors = [memory.empty(size).fill_(number) for number, size in enumerate(sizes)]
    for number, (size, tensor) in enumerate(zip(sizes, tensors, strict=True)):
        assert tensor.shape == (size,) and tensor.eq(number).all()
        assert tensor.untyped_storage().nbytes().bit_count() == 1


def test_the_plan_knows_the_buffers():
    assert STAGING_BUFFERS * offload.BUCKET_SIZE * 6 == host_memory.STAGING_BYTES
    assert host_memory.LARGEST_SLAB_BYTES == offload.LARGEST_SLAB_BYTES
