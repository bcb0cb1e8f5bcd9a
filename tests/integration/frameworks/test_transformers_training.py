"""elf's Trainer trains, logs and calls back as the stock one does in one process."""

import copy
import signal
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, LlamaForCausalLM, TrainerCallback

import elf
from support import replicas
from support.harness import Trap, await_go, await_workers, freeze, kill
from support.with_transformers import (
    Script,
    assert_as_stock,
    collate,
    language_modelling,
    llama,
    rows,
    through_faults,
    train,
)

BEST = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
BEST |= {"load_best_model_at_end": True, "save_total_limit": 1, "logging_steps": 2}


def stock_run(alone, script, tmp_path, workers=2):
    return alone.spawn(train, script.in_one_process(workers), tmp_path / "stock", is_stock=True)


def assert_saved(folder, weights):
    saved = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float64).state_dict()
    torch.testing.assert_close(saved, weights, rtol=0, atol=0)


def test_through_the_leaders_death_and_a_join(any_cluster, alone, tmp_path):
    stock = stock_run(alone, script := Script(arguments=BEST), tmp_path)
    assert_as_stock([joiner := through_faults(any_cluster, script, tmp_path / "elf")], stock)
    assert_saved(tmp_path / "elf", joiner.result()["weights"])
    names = [[each.name for each in (tmp_path / kind).glob("checkpoint-*")] for kind in ("elf", "stock")]
    assert names[0] == names[1]
    assert torch.load(tmp_path / "elf" / names[0][0] / "training_args.bin", weights_only=False).save_total_limit == 1
    assert not any("[warning] a" in each.output for each in any_cluster.processes)


def with_lora():
    model = peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    return language_modelling() | {"model": model}


def in_float32():
    return language_modelling() | {"model": llama(torch.float32)}


def streaming():
    import datasets

    return language_modelling() | {
        "train_dataset": datasets.Dataset.from_list(rows()).to_iterable_dataset(3).shuffle(seed=1, buffer_size=5)
    }


class Regression(torch.nn.Module):
    """It knows nothing of tokens, so the Trainer averages its batches' means."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line = torch.nn.Linear(3, 1).double()

    def forward(self, x, labels):
        return {"loss": (self.line(x)[:, 0] - labels).square().mean()}


def regression():
    x = torch.randn(29, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return {"model": Regression(), "train_dataset": [{"x": row, "labels": row.sum()} for row in x]}


def classification():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=19, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)

    def with_labels(samples):
        return collate(samples) | {"labels": torch.tensor([len(each["input_ids"]) % 2 for each in samples])}

    model = transformers.BertForSequenceClassification(config).double()
    return {"model": model, "train_dataset": rows(), "data_collator": with_labels}


class PullBack(TrainerCallback):
    """Each of its hooks would do harm if a joiner ran it once more."""

    def on_train_begin(self, args, state, control, model, **_):
        self.start = [each.detach().clone() for each in model.parameters()]
        self.pull = 0.1

    def on_epoch_begin(self, args, state, control, model, **_):
        self.pull /= 2
        with torch.no_grad():
            model.lm_head.weight.mul_(0.9)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for parameter, start in zip(model.parameters(), self.start, strict=True):
            parameter.grad += self.pull * (parameter.detach() - start)


def with_a_callback_that_trains():
    return language_modelling() | {"callbacks": [PullBack()]}


class Average:
    def __init__(self, model):
        self.head, self.live = copy.deepcopy(model.lm_head), [model.lm_head.weight.data]
        self.sums, self.norm = {"head": self.live[0].clone()}, [copy.deepcopy(model.model.norm.weight)]


class Meddling(TrainerCallback):
    """It keeps its state in an object of its own, and edits the Trainer's objects."""

    def on_train_begin(self, args, state, control, model, **_):
        self.average = Average(model)

    def on_epoch_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        lr_scheduler.base_lrs = [each / 2 for each in lr_scheduler.base_lrs]
        for each in optimizer.state.values():
            each["exp_avg"].zero_()

    def on_step_end(self, args, state, control, model, **_):
        average, state.eval_steps = self.average, 2
        average.sums["head"] += average.live[0]
        average.head.weight.data.lerp_(average.live[0], 0.1)
        average.norm[0].data.lerp_(model.model.norm.weight.data, 0.1)
        model.config.factor = getattr(model.config, "factor", 1.0) * 0.9

    def on_train_end(self, args, state, control, model, **_):
        model.lm_head.weight.data = self.average.head.weight.data + self.average.sums["head"] * model.config.factor
        model.model.norm.weight.data = self.average.norm[0].data


def with_a_callback_that_meddles():
    return language_modelling() | {"callbacks": [Meddling()]}


def speech():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    noise = "hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop", "mask_time_prob"
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=5, **sizes, **dict.fromkeys(noise, 0.0)))
    data = [{"input_values": each, "labels": each[:8].view(2, 4).argmax(1) + 1} for each in torch.randn(29, 20)]
    return {"model": model, "train_dataset": data}


class OwnLoss(transformers.Trainer):
    """The most common subclass. It has no `__init__`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = 3 * outputs["loss"]
        return (loss, outputs) if return_outputs else loss


def with_its_own_loss():
    return regression() | {"trainer": OwnLoss}


class Annealing(transformers.Trainer):
    """Its loss is a mean over rows. It keeps a factor, and gathers values to log."""

    def __init__(self, **options):
        super().__init__(**options)
        self.factor, self.first_tokens = 1.0, []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.first_tokens += inputs["input_ids"][:, 0].tolist()
        return self.factor * model(inputs["input_ids"]).logits[:, 0].square().mean()

    def log(self, logs, *arguments):
        super().log(logs | {"first_tokens": sum(self.first_tokens)}, *arguments)
        self.first_tokens = []
        self.factor *= 0.9
        self.args.max_grad_norm *= 0.9


def annealing():
    return language_modelling() | {"trainer": Annealing}


def translation():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=19, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).double()
    classes = {"trainer": transformers.Seq2SeqTrainer, "arguments": transformers.Seq2SeqTrainingArguments}
    return classes | {"model": model, "train_dataset": rows(), "eval_dataset": rows(11, 1), "data_collator": collate}


def stopping_early():
    return language_modelling() | {"callbacks": [EarlyStoppingCallback(4, early_stopping_threshold=10)]}


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
BY_EPOCH = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")
SCRIPTS = {
    "LoRA, recomputed": Script(with_lora, BEST | {"gradient_checkpointing": True}),
    "a stream": Script(streaming, {"max_steps": 11}),
    "a mean over samples": Script(regression, {"train_sampling_strategy": "sequential"}),
    "a subclass": Script(with_its_own_loss),
    "a subclass with state": Script(annealing, {"gradient_accumulation_steps": 1}),
    "a mean over tokens that ignores their count": Script(translation, BY_EPOCH | {"gradient_accumulation_steps": 1}),
    "a short batch dropped": Script(
        regression, {"dataloader_drop_last": True, "dataloader_num_workers": 1, "data_seed": 3}
    ),
    "a classifier that ignores the count of labels": Script(classification),
    "the same, with no accumulation": Script(classification, {"gradient_accumulation_steps": 1}),
    "label smoothing": Script(arguments={"label_smoothing_factor": 0.1, "num_train_epochs": 2.6}),
    "a callback that trains": Script(with_a_callback_that_trains, BY_EPOCH | {"eval_on_start": True}),
    "a callback that meddles": Script(with_a_callback_that_meddles, {"eval_strategy": "steps", "eval_steps": 100}),
    "a summed CTC loss": Script(speech, {"include_num_input_tokens_seen": "no"}),
    "early stopping, on a plateau": Script(stopping_early, BEST | PLATEAU | {"eval_steps": 2, "save_steps": 2}),
}


@pytest.mark.long
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_what_people_train(cluster, make_cluster, tmp_path, script):
    stock = stock_run(make_cluster(), script, tmp_path)
    assert_as_stock([through_faults(cluster, script, tmp_path / "elf")], stock)


class NoteSteps(TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        if state.is_world_process_zero:
            with Path(args.output_dir, "evaluated").open("a") as file:
                print(state.global_step, file=file)


class WithABaseline(transformers.Trainer):
    def train(self, *arguments):
        self.evaluate()
        return super().train(*arguments)


def with_a_baseline():
    return language_modelling() | {"trainer": WithABaseline, "callbacks": [NoteSteps()]}


@pytest.mark.long
def test_a_joiners_evaluation_before_training_overwrites_nothing(cluster, tmp_path):
    script = Script(with_a_baseline, {"eval_strategy": "steps", "eval_steps": 3})
    first = cluster.spawn(train, script, tmp_path / "elf", script={("after", 3): await_go})
    first.reached("after", 3)
    joiner = cluster.spawn(train, script, tmp_path / "elf")
    assert first.result() and joiner.result()
    assert (tmp_path / "elf/evaluated").read_text().split() == ["0", "3", "6", "9", "12", "15", "18", "21", "24"]


@pytest.mark.long
def test_a_leader_that_was_evicted_while_it_saved_removes_no_checkpoint(make_cluster, tmp_path):
    script, cluster = Script(arguments=BEST | {"eval_steps": 2, "save_steps": 2}), make_cluster(lease=2)
    stock = stock_run(make_cluster(), script, tmp_path)
    trap = Trap(transformers.Trainer, "_save_rng_state", freeze)
    frozen, other = cluster.start(
        train, [{("after", 0): trap}, {("after", 8): await_workers(2)}], script, tmp_path / "elf"
    )
    other.reached("after", 8)
    frozen.signal(signal.SIGCONT)
    torch.testing.assert_close(other.result()["weights"], stock.result()["weights"], rtol=2e-5, atol=2e-5)


def shard_of_rows(number):
    return rows(9, seed=number)


def with_a_stream_of_elfs():
    return language_modelling() | {"train_dataset": elf.Stream(range(3), shard_of_rows, lanes=1, window=4)}


def with_the_same_rows():
    return language_modelling() | {"train_dataset": [row for number in range(3) for row in shard_of_rows(number)]}


@pytest.mark.long
def test_a_stream_of_elfs_is_shuffled_unless_it_is_to_be_sequential(cluster, make_cluster, tmp_path):
    script = Script(with_a_stream_of_elfs, {"max_steps": 10, "train_sampling_strategy": "sequential"})
    stock = stock_run(make_cluster(), replace(script, parts=with_the_same_rows), tmp_path).result()
    in_order = through_faults(cluster, script, tmp_path / "elf").result()
    torch.testing.assert_close(in_order["weights"], stock["weights"], rtol=2e-5, atol=2e-5)
    script = script.with_arguments(train_sampling_strategy="random")
    shuffled = make_cluster().spawn(train, script, tmp_path / "shuffled", global_batch_size=8).result()
    assert shuffled["logs"][0]["loss"] != pytest.approx(stock["logs"][0]["loss"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bf16"), *(pytest.param("cuda:0", each, marks=pytest.mark.gpu) for each in ("bf16", "fp16"))],
)
def test_mixed_precision(any_cluster, alone, tmp_path, precision):
    """The stock run has the same parts, so the first forward passes round alike. The backward passes do not."""
    script = Script(in_float32, {"max_steps": 10, "learning_rate": 1e-3, "gradient_accumulation_steps": 4})
    exact = alone.spawn(train, script, tmp_path / "exact", is_stock=True)
    stock = alone.spawn(train, script := script.with_arguments(**{precision: True}), tmp_path / "stock", is_stock=True)
    assert_as_stock([joiner := through_faults(any_cluster, script, tmp_path / "elf", global_batch_size=8)], stock, 0.03)
    own, narrow, wide = (each.result()["logs"][0]["loss"] for each in (joiner, stock, exact))
    assert abs(own - narrow) < abs(own - wide) / 10


@pytest.mark.long
def test_members_with_no_part_and_one_that_is_evicted(make_cluster, tmp_path):
    script, cluster = (
        Script(arguments=BEST | {"gradient_accumulation_steps": 1, "num_train_epochs": 2}),
        make_cluster(lease=2),
    )
    stock = stock_run(make_cluster(), script, tmp_path)
    scripts = [{("forward", 2): freeze}, {("after", 8): await_workers(3), ("evaluation", 12): kill}, {}]
    frozen, victim, idle = cluster.start(train, scripts, script, tmp_path / "elf", global_batch_size=4)
    victim.reached("after", 8)
    frozen.signal(signal.SIGCONT)
    assert_as_stock([frozen, idle], stock)
    assert victim.exit_code() == -9


@pytest.mark.long
@pytest.mark.parametrize("way", ["resume_from_checkpoint", "checkpoint_dir"])
def test_a_resume_at_another_size(make_cluster, tmp_path, way):
    script, folder = Script(arguments={"save_strategy": "steps", "save_steps": 5}), tmp_path / "elf"
    stock = stock_run(make_cluster(), script, tmp_path)
    options = (
        {"elf_options": {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 3}} if way == "checkpoint_dir" else {}
    )
    first = make_cluster().start(train, [{("after", 6): kill}] * 2, script, folder, **options)
    assert [each.exit_code() for each in first] == [-9, -9]
    if way == "resume_from_checkpoint":
        stock.result()
        stock = stock_run(make_cluster(), replace(script, resume=str(folder / "checkpoint-5")), tmp_path)
        script = replace(script, resume=True)
    script, cluster = script.with_arguments(gradient_accumulation_steps=1), make_cluster()
    resumed = cluster.start(train, [{("after", 9): await_go}, {}, {}], script, folder, **options)
    resumed[0].reached("after", 9)
    assert_as_stock([*resumed, cluster.spawn(train, script, folder, **options)], stock)
    assert resumed[0].told("step")[0][0] > 0


@pytest.mark.long
@pytest.mark.oldest
def test_fsdp2_through_a_kill_and_a_join(any_cluster, alone, tmp_path):
    script = Script(in_float32, BEST | {"per_device_train_batch_size": 1})
    stock, script = stock_run(alone, script, tmp_path, workers=4), script.with_arguments(fsdp=True)
    scripts = [{1: {("forward", 2): kill}}, {0: {("after", 4): await_go}}]
    _, second = replicas.start(any_cluster, train, scripts, script, tmp_path / "elf", with_local_rank=True)
    second[0].reached("after", 4)
    joiner = replicas.spawn(any_cluster, train, script, tmp_path / "elf", with_local_rank=True)
    assert_as_stock([*second, *joiner], stock, tolerance=2e-4)
    assert_saved(tmp_path / "elf", {name: each.double() for name, each in joiner[0].result()["weights"].items()})
