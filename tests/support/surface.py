"""All that a program can rely on in the elf that this process has imported, as nested dicts of facts.

It runs on every release, so it knows no private module: it inspects live objects, and asks a live controller.
A later surface may have more facts, but must keep each earlier one. The exceptions are in `breaks`.
"""

import ast
import enum
import importlib
import inspect
import io
import json
import math
import pkgutil
import queue
import re
import sys
import tempfile
import time
import tomllib
import typing
import urllib.error
import urllib.request
from contextlib import contextmanager, redirect_stdout, suppress
from unittest import mock

import grpc
import torch
import typer
import yaml
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import elf
from elf_controller._cli import main
from elf_proto import elf_pb2 as pb
from elf_proto import elf_pb2_grpc
from support.release_server import PACKAGES, assert_imported_from

# Facts that restrict a caller. The brackets keep them apart from any name of elf's.
REQUIRED, LEAST, MOST = "(required)", "(least)", "(most)"

_SECONDS = 120
_MADE_BY_ELF = ("Controller", "Step", "Variable")  # so their constructors are not public
_PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__next__", "__len__", "__getitem__", "__contains__", "__call__")


def breaks(old, new, path=""):
    """How `new` would break a program written against `old`: a line for each fact."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
    found = []
    for name, fact in old.items():
        if name not in (REQUIRED, LEAST, MOST):
            found += breaks(fact, new[name], f"{path}/{name}") if name in new else [f"{path}/{name} is gone"]
    if new.get(LEAST, -math.inf) > old.get(LEAST, -math.inf) or new.get(MOST, math.inf) < old.get(MOST, math.inf):
        found.append(f"{path} has a narrower range")
    for name, fact in new.items():
        if isinstance(fact, dict) and REQUIRED in fact and REQUIRED not in old.get(name, {}):
            found.append(f"{path}/{name} is now required")
    return found


def describe(root):
    """`root` is the checkout or the unpacked release that elf was imported from."""
    strings = _strings(root)
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    slurm = "".join(path.read_text() for path in root.glob("deploy/slurm/*.sbatch"))
    surface = {
        "distribution": {"name": project["name"], "scripts": _each(project["scripts"])},
        "python": _python(),
        "environment": _each(text for text in strings if re.fullmatch(r"ELF_[A-Z_]+", text)),
        "slurm environment": _each(re.findall(r"\$\{(ELF_[A-Z_]+):-", slurm)),
        "command": _command(_root_command()),
        "proto": _proto(),
        "helm": {path.parent.name: _chart(path.parent) for path in root.glob("deploy/*/Chart.yaml")},
        **_served(text for text in strings if re.fullmatch(r"/(\w[\w./-]*)?", text)),
    }
    assert_imported_from(root)
    return surface


def _each(names):
    return {name: {} for name in names}


def _strings(root):
    files = [path for part in ("proto", "controller", "worker") for path in (root / part).rglob("*.py")]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _keys(data):
    """The keys of JSON data at every depth."""
    if isinstance(data, list):
        return {"[]": _keys(data[0])} if data else {}
    return {key: _keys(value) for key, value in data.items()} if isinstance(data, dict) else {}


# Python


def _python():
    instances, checkpoint = _used_once()
    modules = {}
    for module in (module for package in PACKAGES for module in _public_modules(package)):
        if hasattr(module, "__all__"):
            modules[module.__name__] = {name: _value(getattr(module, name), instances) for name in module.__all__}
        else:  # generated code, whose details are under "proto"
            names = [name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)]
            modules[module.__name__] = _each(names)
    modules["elf"]["Worker"]["()"] = _with_options(elf.Worker)
    modules["elf"]["Trainer"]["()"] = _with_options(elf.Trainer, *_model())
    modules["elf"]["load_checkpoint"]["result"] = _each(checkpoint)
    return modules


def _public_modules(name):
    yield (module := importlib.import_module(name))
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name[0] != "_":
            yield from _public_modules(f"{name}.{child.name}")


def _model():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def _used_once():
    """An instance of each class, for the attributes that only instances have; and a checkpoint."""
    with elf.create_controller() as controller, tempfile.TemporaryDirectory() as folder:
        with elf.Worker(controller, job="worker") as worker:
            variable = worker.add_weight_variable("sum")
            worker.commit_and_join()
            worker.begin_batch()
            worker.finish()
        model, optimizer = _model()
        with elf.Trainer(model, optimizer, controller=controller, checkpoint_dir=folder, progress=False) as trainer:
            for step in trainer.steps(torch.ones(1, 1), batch_size=1, epochs=1):
                for x in step:
                    step.backward(model(x).mean())
        instances = [controller, worker, variable, trainer, step, elf.testing.FaultPlan(), elf.State()]
        return {type(instance): instance for instance in instances}, elf.load_checkpoint(folder)


def _value(value, instances):
    if not inspect.isclass(value):
        return {"()": _signature(value)} if callable(value) else {}
    facts = {"bases": _each(base.__name__ for base in value.__mro__[1:] if _is_public(base))}
    if hasattr(value, "_fields"):
        facts["fields"] = list(value._fields)  # one more would break unpacking
    own = [base for base in value.__mro__ if _is_elfs(base.__module__)]
    if value.__name__ not in _MADE_BY_ELF and any(vars(base).keys() & {"__init__", "__new__"} for base in own):
        facts["()"] = _signature(value)
    facts |= _each(name for name in _PROTOCOLS if name in dir(value))
    names = {name for base in own for name in vars(base)} | set(dir(instances.get(value)))
    for name in sorted(name for name in names if name[0] != "_"):
        member = getattr(value, name, None)
        facts[f".{name}"] = {"()": _signature(member)} if inspect.isroutine(member) else "an attribute"
    return facts


def _is_elfs(module_name):
    return module_name.partition(".")[0] in PACKAGES


def _is_public(kind):
    return not _is_elfs(kind.__module__) or kind.__name__ in elf.__all__


def _signature(function):
    facts = {}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
            continue
        fact = {REQUIRED: {}} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            fact["position"] = position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            fact["keyword"] = {}
        facts[parameter.name] = fact
    return facts


def _with_options(kind, *arguments):
    """Its signature, with the keywords that `**options` takes spelled out.

    The candidates are the arguments of every call inside elf while one is made. The call that has most of those that
    `kind` accepts is where the options end up, and shows their defaults.
    """
    facts, calls = _signature(kind), []
    facts.pop("**", None)

    def note(frame, event, _):
        if event == "call" and _is_elfs(frame.f_globals.get("__name__", "")):
            values = inspect.getargvalues(frame)
            calls.append({name: values.locals[name] for name in values.args if name in values.locals})

    def accepts(name, value):
        with suppress(TypeError, elf.UsageError):
            kind(*arguments, **{name: value})
            return True
        return False

    sys.setprofile(note)
    try:
        kind(*arguments)
    finally:
        sys.setprofile(None)
    options = [{name: value for name, value in call.items() if accepts(name, value)} for call in calls]
    defaults = max(options, key=lambda found: len(found.keys() - facts.keys()))
    return {name: {"default": repr(value), "keyword": {}} for name, value in defaults.items()} | facts


# The command


def _root_command():
    with mock.patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as call, suppress(SystemExit):
        main()
    return typer.main.get_command(call.call_args.args[0])


def _command(command):
    facts = {name: _command(each) for name, each in getattr(command, "commands", {}).items()}
    facts |= _each(command.context_settings.get("help_option_names", []))
    facts["options may follow arguments"] = command.context_settings.get("allow_interspersed_args", True)
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        fact = {REQUIRED: {}} if parameter.required else {"default": repr(parameter.default)}
        variables = parameter.envvar or []
        fact["environment"] = _each([variables] if isinstance(variables, str) else variables)
        fact["count"] = parameter.nargs
        fact["takes"] = _each(_takes(hints[parameter.name]))
        fact |= {key: limit for key, limit in ((LEAST, parameter.min), (MOST, parameter.max)) if limit is not None}
        if parameter in arguments:
            facts[f"argument {arguments.index(parameter)}"] = fact
        else:
            facts |= {flag: fact | {"synonyms": _each(parameter.opts)} for flag in parameter.opts}
            facts |= _each(parameter.secondary_opts)
    return facts


def _takes(hint):
    hint = next(iter(typing.get_args(hint)), hint)  # without its `| None`
    if isinstance(hint, enum.EnumType):
        return [member.value for member in hint]
    kinds = {bool: ["no value"], int: ["integers"], float: ["integers", "fractions"]}
    return kinds.get(hint, ["integers", "fractions", "text"])


# gRPC


def _proto():
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    facts = _types(file.message_type, file.enum_type)
    for service in file.service:
        facts[service.name] = {
            method.name: {
                "request": ["stream"] * method.client_streaming + [method.input_type],
                "response": ["stream"] * method.server_streaming + [method.output_type],
            }
            for method in service.method
        }
    return {file.package: facts}


def _types(messages, enums):
    facts = {each.name: {value.name: value.number for value in each.value} for each in enums}
    for message in messages:
        facts[message.name] = _types(message.nested_type, message.enum_type)
        for field in message.field:
            facts[message.name][field.name] = {
                "number": field.number,
                "type": field.type_name or field.Type.Name(field.type),
                "label": field.Label.Name(field.label),
                "oneof": message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None,
            }
    return facts


# What a controller serves


def _served(paths):
    with elf.create_controller(http="127.0.0.1:0", lease=_SECONDS) as controller, _busy_job(controller.address):
        routes = {path: answer for path in paths if (answer := _get(f"http://{controller.http_address}{path}"))}
        return {
            "grpc services": _each(_services(controller.address)),
            "http": {path: {kind: _body(path, kind, body)} for path, (kind, body) in routes.items()},
            "json": {name: _keys(_json_output(name, controller.address)) for name in ("status", "events")},
        }


@contextmanager
def _busy_job(address):
    """A job whose one member reports every figure, so that every metric and key shows."""
    gpu = pb.Gpu(model="m", uuid="u", memory_used_bytes=1, memory_total_bytes=1, load_percent=1, temperature_celsius=1)
    figures = ["samples", "samples_per_second", "loss", "step_seconds", "compute_seconds", "checkpoint_age_seconds"]
    telemetry = pb.Telemetry(gpu=gpu, **dict.fromkeys(figures, 1))
    hello = pb.Hello(job="job", worker="0" * 32, name="name", host="host", initial_workers=1, total_steps=2)
    reports = queue.SimpleQueue()
    reports.put(pb.Report(hello=hello, status=pb.Status(phase=pb.Status.WAITING)))
    with _channel(address) as channel:
        stub = elf_pb2_grpc.ControllerStub(channel)
        stream = stub.Attend(iter(reports.get, None), timeout=_SECONDS)
        generation = next(filter(None, (orders.verdict.seat.generation for orders in stream)))
        status = pb.Status(phase=pb.Status.RUNNING, generation=generation, holder=True, ballots=1, step=1, shard=1)
        reports.put(pb.Report(status=status, telemetry=telemetry))

        def heard():
            [job] = stub.ListJobs(pb.ListJobsRequest(), timeout=_SECONDS).jobs
            return job.HasField("loss")

        _wait_until(heard)
        try:
            yield
        finally:
            reports.put(None)


def _wait_until(condition):
    deadline = time.monotonic() + _SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {condition.__name__}"
        time.sleep(0.005)


def _channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def _services(address):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    with _channel(address) as channel:
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        [answer] = stub.ServerReflectionInfo(iter([request]), timeout=_SECONDS)
    return [service.name for service in answer.list_services_response.service]


def _get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(urllib.error.HTTPError), opener.open(url, timeout=_SECONDS) as response:
        return response.headers.get_content_type(), response.read()
    return None


def _body(path, kind, body):
    if path == "/metrics":
        return _metrics(body.decode())
    return _keys(json.loads(body)) if kind == "application/json" else {}


def _metrics(text):
    facts = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = facts.setdefault(sample.name, {"type": family.type, "labels": {}})["labels"]
            for label, value in sample.labels.items():
                labels.setdefault(label, {})[value] = {}
    return facts


def _json_output(command, address):
    arguments = ["elf", command, "--json", "--controller", address]
    with mock.patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main()
    return json.loads(output.getvalue().splitlines()[0])


# Helm


def _chart(folder):
    defaults = yaml.safe_load((folder / "values.yaml").read_text())
    return {"defaults": defaults, "schema": _schema(json.loads((folder / "values.schema.json").read_text()))}


def _schema(schema):
    kinds = schema.get("type", [])
    facts = {"takes": _each([kinds] if isinstance(kinds, str) else kinds) | _each(schema.get("enum", []))}
    facts |= {key: schema[word] for key, word in ((LEAST, "minimum"), (MOST, "maximum")) if word in schema}
    return facts | {f".{name}": _schema(each) for name, each in schema.get("properties", {}).items()}
