"""What the SDK uses of gRPC: a worker's stream and its rendezvous calls, to the simulated controller."""

import queue

import grpc
from greenlet import getcurrent

from elf_proto._address import Address
from elf_proto._errors import ControllerError
from simulation.threads import SimpleQueue, Thread, current_process


class RpcError(grpc.RpcError):
    def __init__(self, code):
        self._code = code

    def code(self):
        return self._code


class Call:
    """Delivers in order each way, until an end closes it. A partition holds messages back."""

    def __init__(self, process):
        self.process, self._world = process, process.world
        self._inbox = SimpleQueue()
        self._last = {"up": 0.0, "down": 0.0}

    def carry_up(self, action, *args):
        self._world.at(self._arrival("up"), action, self, *args)

    def answer(self, message):
        self._world.at(self._arrival("down"), self._inbox.put, message)

    def fail(self, code=grpc.StatusCode.UNAVAILABLE):
        self.answer(RpcError(code))

    def receive(self, timeout=None):
        try:
            message = self._inbox.get(timeout)
        except queue.Empty:
            raise RpcError(grpc.StatusCode.DEADLINE_EXCEEDED) from None
        if isinstance(message, RpcError):
            raise message
        return message

    def _arrival(self, way):
        self._last[way] = max(max(self._world.now, self.process.cut_until) + self._world.delay(), self._last[way])
        return self._last[way]


class Stream(Call):
    def __init__(self, process, reports):
        super().__init__(process)
        self.hello, self.orders, self._closed = None, None, False
        process.stream = self
        process.descriptors.append(self)
        Thread(self._send, (reports,), name="grpc").start()

    def _send(self, reports):
        controller = self.process.run.controller
        for report in reports:
            if self._closed:
                return
            action = controller.on_report if self.hello else controller.on_hello
            self.hello = self.hello or report.hello
            self.carry_up(action, report, getcurrent().reported_state)
            if report.puts or report.queries:
                self.carry_up(controller.on_keys, report)

    def __iter__(self):
        try:
            while orders := self.receive():
                yield orders
        finally:
            self._closed = True

    def cancel(self):
        if not self._closed:
            self._closed = True
            self._inbox.put(RpcError(grpc.StatusCode.CANCELLED))
            if self.hello:
                self.carry_up(self.process.run.controller.on_disconnect)

    close = cancel


class Client:
    metadata = ()

    def __init__(self, address):
        self.address, self.stub = Address.parse(address), self
        self._process = current_process()
        self._controller = self._process.run.controller

    def Attend(self, reports, metadata):
        return Stream(self._process, reports)

    def PutKey(self, request, timeout, metadata):
        return self._call(self._controller.put_key, request, timeout)

    def GetKeys(self, request, timeout, metadata):
        return self._call(self._controller.get_keys, request, timeout)

    def _call(self, method, request, timeout):
        call = Call(self._process)
        call.carry_up(method, request)
        return call.receive(timeout)

    def explain(self, error):
        return ControllerError(error.code().name)

    def close(self):
        pass
