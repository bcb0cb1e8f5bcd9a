"""A tiny float64 Llama under the Trainer of Transformers: the stock one in one process, and elf's."""

from dataclasses import dataclass, field, replace

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments

import elf.transformers
from support.harness import await_go, kill
from support.regression import sizes
from support.replicas import whole

VOCABULARY, SAMPLES = 19, 29
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 3,
    "num_train_epochs": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # or Adam would blow the rounding in a tiny gradient up
    "warmup_steps": 2,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "include_num_input_tokens_seen": "non_padding",
}
TIMINGS = "runtime", "per_second", "preparation_time"


def rows(samples=SAMPLES, seed=0):
    """Of different lengths."""
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(1, VOCABULARY, (3 + number % 5,), generator=generator) for number in range(samples)]
    return [{"input_ids": each.tolist()} for each in tokens]


def collate(samples):
    tokens = pad_sequence([torch.as_tensor(each["input_ids"]) for each in samples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def llama(dtype=torch.float64, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, initializer_range=0.3, **sizes)).to(dtype)


def accuracy(prediction):
    predicted, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (predicted == labels)[labels >= 0].mean(), "rows": len(labels)}


def language_modelling():
    return {
        "model": llama(),
        "train_dataset": rows(),
        "eval_dataset": rows(11, seed=1),
        "data_collator": collate,
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }


@dataclass
class Script:
    """`parts()` returns the Trainer's keywords, and may name its class and that of its arguments."""

    parts: object = language_modelling
    arguments: dict = field(default_factory=dict)
    resume: object = None

    def with_arguments(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def in_one_process(self, workers):
        """At the global batch that so many workers have."""
        size = (ARGUMENTS | self.arguments)["per_device_train_batch_size"]
        return self.with_arguments(per_device_train_batch_size=size * workers)


class Events(TrainerCallback):
    """It has no `state()`, like most that people write."""

    def __init__(self):
        self.seen = []


for _event in (
    "epoch_begin",
    "step_begin",
    "substep_end",
    "optimizer_step",
    "step_end",
    "evaluate",
    "save",
    "epoch_end",
):
    setattr(
        Events,
        f"on_{_event}",
        lambda self, _, state, *__, event=_event, **___: self.seen.append((event, state.global_step)),
    )


def train(actor, script, folder, *, is_stock=False, **options):
    """Its script's places are "begin", "forward", "evaluation" and "after"."""
    parts = script.parts()
    kind, arguments = parts.pop("trainer", transformers.Trainer), parts.pop("arguments", TrainingArguments)

    class Places(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            job = None if is_stock else trainer._member.job
            actor.tell("step", (state.global_step - 1, job and job.replicas))
            actor.at("after", state.global_step - 1, job)

    def at_forward(model, _):
        place = "forward" if model.training else "evaluation"
        actor.at(place, trainer.state.global_step, None if is_stock else trainer._member.job)

    arguments = arguments(folder, use_cpu=actor.device.type == "cpu", **ARGUMENTS | script.arguments)
    callbacks = [events := Events(), *parts.pop("callbacks", ()), Places()]
    trainer = (kind if is_stock else elf.transformers.elastic(kind))(
        args=arguments, callbacks=callbacks, **parts, **options
    )
    trainer.model.register_forward_pre_hook(at_forward)
    output = trainer.train(script.resume)
    trainer.save_model()
    return {
        "weights": {name: whole(each) for name, each in trainer.model.state_dict().items()},
        "logs": [{k: v for k, v in logs.items() if not k.endswith(TIMINGS)} for logs in trainer.state.log_history],
        "events": events.seen,
        "end": [output.global_step, output.training_loss, trainer.state.best_global_step],
        "leader": trainer.is_world_process_zero(),
    }


def assert_as_stock(processes, stock, tolerance=2e-5, ignored=("total_flos",)):
    """The count of operations depends on the padding."""
    results, expected = [each.result() for each in processes], stock.result()
    for result in (*results, expected):
        result["logs"] = [{k: v for k, v in logs.items() if not k.endswith(ignored)} for logs in result["logs"]]
    for result in results:
        assert result["events"] == expected["events"]
        assert result["end"][::2] == expected["end"][::2]
        for name in ("weights", "logs"):
            torch.testing.assert_close(result[name], expected[name], rtol=tolerance, atol=tolerance, check_dtype=False)
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
    assert sum(result["leader"] for result in results) == 1


def through_faults(cluster, script, folder, **options):
    """Of two workers the leader is killed, then one joins, and then the other is killed. Returns the joiner."""
    scripts = [{("forward", 2): kill}, {("after", 4): await_go, ("forward", 7): kill}]
    _, second = cluster.start(train, scripts, script, folder, **options)
    second.reached("after", 4)
    joiner = cluster.spawn(train, script, folder, **options)
    joiner.result()
    assert (sizes(second), sizes(joiner)) == ([2, 1, 2], [2, 1])
    return joiner
