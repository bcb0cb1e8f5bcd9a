"""Every class of torch.nn and torch.optim, and every tool of torch.nn.utils, each in a small use of its own."""

import math

import torch
from torch import nn, optim
from torch.nn import utils
from torch.nn.utils import parametrizations, parametrize, prune, rnn
from torch.optim import lr_scheduler, swa_utils


class Use(nn.Module):
    """Takes four features, and feeds `layer` a sample of that shape. `call(layer, x)` is for other signatures."""

    def __init__(self, layer, *shape, call=None):
        super().__init__()
        self.front, self.layer = nn.Linear(4, math.prod(shape)).double(), layer.double()
        self.shape, self.call = shape, call

    def forward(self, features):
        x = self.front(features).tanh().unflatten(1, self.shape)
        output = self.call(self.layer, x) if self.call else self.layer(x)
        return output if output.ndim == 0 else (output - 0.3).square().mean()


def use(name, *arguments, shape=(4,), call=None, **options):
    return {name: lambda: Use(getattr(nn, name)(*arguments, **options), *shape, call=call)}


def each(names, *arguments, **options):
    return {key: make for name in names.split() for key, make in use(name, *arguments, **options).items()}


def in_all_dimensions(names, *arguments, **options):
    uses = [each(names.replace("#", f"{n}d"), *arguments, shape=(2, *[4] * n), **options) for n in (1, 2, 3)]
    return uses[0] | uses[1] | uses[2]


def first(layer, x):
    return layer(x)[0]


def twice(layer, x):
    return layer(x, x.flip(-1))


def classes(x):
    return x.detach().argmax(-1)


def signs(x):
    return x.detach()[:, 0].sign()


def rows(x):
    return (x.detach().abs() * 40).long() % 7


def looked_up(layer, x):
    return layer(rows(x)).flatten(1)[:, :4] * x


def unpooled(layer, x):
    pool = getattr(nn.functional, f"max_pool{x.ndim - 2}d")
    return layer(*pool(x, 2, return_indices=True))


def packed(layer, x):
    lengths = 1 + classes(x[:, 0]) % 3
    output = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    return rnn.pad_packed_sequence(output, batch_first=True, total_length=3)[0]


def ctc(layer, x):
    return layer(x.log_softmax(-1).transpose(0, 1), 1 + classes(x)[:, :1] % 3, [3] * len(x), [1] * len(x))


def initialised(name, *arguments, shape, **options):
    def make():
        made = Use(getattr(nn, name)(*arguments, **options), *shape)
        made.layer(torch.randn(2, *shape, dtype=torch.float64))
        return made

    return {name: make}


def lazy(name, *arguments, **options):
    uses = [initialised(f"Lazy{name}{n}d", *arguments, shape=(2, *[3] * n), **options) for n in (1, 2, 3)]
    return uses[0] | uses[1] | uses[2]


def linear(name, change):
    """`change` alters a Linear in place."""

    def make():
        made = Use(nn.Linear(4, 4), 4)
        change(made.layer)
        return made

    return {name: make}


def variant(label, uses):
    return {f"{name} {label}": make for name, make in uses.items()}


SEQUENCE, IMAGE = {"shape": (3, 4)}, {"shape": (4, 4, 4)}
TRANSFORMER = {"dim_feedforward": 4, "dropout": 0.0, "batch_first": True}

# One process's weights, with micro_batch_size or without.
EXACT = {
    **each("CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU"),
    **each("ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Flatten Sequential"),
    **each("Softmax Softmin LogSoftmax", -1),
    **use("Threshold", 0.1, 0.0),
    **use("Unflatten", 1, (2, 2)),
    **use("Linear", 4, 3),
    **initialised("LazyLinear", 3, shape=(4,)),
    **use("Bilinear", 4, 4, 2, call=twice),
    **each("CosineSimilarity PairwiseDistance", call=twice),
    **each("LayerNorm RMSNorm", 4),
    **use("GroupNorm", 2, 4, **IMAGE),
    **each("Softmax2d", **IMAGE),
    **each("ChannelShuffle PixelShuffle PixelUnshuffle Unfold LocalResponseNorm CrossMapLRN2d", 2, **IMAGE),
    **each("Upsample UpsamplingBilinear2d UpsamplingNearest2d", scale_factor=2, **IMAGE),
    **use("Fold", (3, 3), 2, shape=(4, 4)),
    **in_all_dimensions("AdaptiveAvgPool# AdaptiveMaxPool# AvgPool# MaxPool#", 2),
    **in_all_dimensions("MaxUnpool#", 2, call=unpooled),
    **in_all_dimensions("LPPool#", 2, 2),
    **in_all_dimensions("CircularPad# ReflectionPad# ReplicationPad# ZeroPad#", 1),
    **in_all_dimensions("ConstantPad#", 1, 0.5),
    **in_all_dimensions("Conv# ConvTranspose#", 2, 2, 2),
    **lazy("Conv", 2, 2),
    **lazy("ConvTranspose", 2, 2),
    **in_all_dimensions("InstanceNorm#", 2, affine=True),
    **variant("with statistics", in_all_dimensions("InstanceNorm#", 2, affine=True, track_running_stats=True)),
    **lazy("InstanceNorm"),
    **each("RNN GRU LSTM", 4, 3, batch_first=True, call=first, **SEQUENCE),
    **variant("packed", use("GRU", 4, 3, batch_first=True, call=packed, **SEQUENCE)),
    **each("RNNCell GRUCell", 4, 3),
    **use("LSTMCell", 4, 3, call=first),
    **use("MultiheadAttention", 4, 2, batch_first=True, call=lambda layer, x: layer(x, x, x)[0], **SEQUENCE),
    **use("TransformerEncoderLayer", 4, 2, **TRANSFORMER, **SEQUENCE),
    **use("TransformerDecoderLayer", 4, 2, call=twice, **TRANSFORMER, **SEQUENCE),
    **use("Transformer", 4, 2, 1, 1, call=twice, **TRANSFORMER, **SEQUENCE),  # and so its encoder and decoder
    **each("Embedding EmbeddingBag", 7, 4, padding_idx=0, call=looked_up),
    **each("L1Loss MSELoss HuberLoss SmoothL1Loss PoissonNLLLoss", call=twice),
    **each("BCEWithLogitsLoss MultiLabelSoftMarginLoss", call=lambda layer, x: layer(x, (x > 0).double())),
    **use("BCELoss", call=lambda layer, x: layer(x.sigmoid(), (x > 0).double())),
    **each("SoftMarginLoss HingeEmbeddingLoss", call=lambda layer, x: layer(x, x.detach().flip(1).sign())),
    **each("CrossEntropyLoss NLLLoss MultiMarginLoss", call=lambda layer, x: layer(x, classes(x))),
    **use("MultiLabelMarginLoss", call=lambda layer, x: layer(x, (x > 0).long() - 1)),
    **use("KLDivLoss", reduction="batchmean", call=lambda layer, x: layer(x.log_softmax(1), x.flip(1).softmax(1))),
    **use("GaussianNLLLoss", call=lambda layer, x: layer(x, x.flip(1), x.exp())),
    **use("CosineEmbeddingLoss", call=lambda layer, x: layer(x, x.flip(1), signs(x))),
    **use("MarginRankingLoss", call=lambda layer, x: layer(x[:, 1], x[:, 2], signs(x))),
    **each("TripletMarginLoss TripletMarginWithDistanceLoss", call=lambda layer, x: layer(x, x.flip(1), x.roll(1, 1))),
    **use("CTCLoss", call=ctc, **SEQUENCE),
    **use("AdaptiveLogSoftmaxWithLoss", 4, 4, [2], 2.0, call=lambda layer, x: layer(x, classes(x)).loss),
    **linear("weight_norm", parametrizations.weight_norm),
    **linear("weight_norm by hook", utils.weight_norm),
    **linear("orthogonal", parametrizations.orthogonal),
    **linear("register_parametrization", lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh())),
    **linear("identity", lambda m: prune.identity(m, "weight")),
    **linear("l1_unstructured", lambda m: prune.l1_unstructured(m, "weight", 3)),
    **linear("random_unstructured", lambda m: prune.random_unstructured(m, "weight", 3)),
    **linear("ln_structured", lambda m: prune.ln_structured(m, "weight", 1, 2, 0)),
    **linear("random_structured", lambda m: prune.random_structured(m, "weight", 1, 0)),
    **linear("custom_from_mask", lambda m: prune.custom_from_mask(m, "weight", torch.eye(4))),
    **linear(
        "global_unstructured", lambda m: prune.global_unstructured([(m, "weight")], prune.L1Unstructured, amount=3)
    ),
}
if hasattr(nn, "LinearCrossEntropyLoss"):
    EXACT |= use("LinearCrossEntropyLoss", 4, 4, call=lambda layer, x: layer(x, classes(x)))

# With micro_batch_size, the weights of one process that runs the same micro-batches. Without, the log says otherwise.
BATCH_NORMS = in_all_dimensions("BatchNorm#", 2) | lazy("BatchNorm")
RANDOM = {
    **each("Dropout AlphaDropout RReLU"),
    **in_all_dimensions("Dropout#"),
    **use("FeatureAlphaDropout", **IMAGE),
    **use("FractionalMaxPool2d", 2, output_size=2, **IMAGE),
    **use("FractionalMaxPool3d", 2, output_size=2, shape=(1, 4, 4, 4)),
}
# Exact with micro_batch_size, and refused without.
BY_FREQUENCY = variant("by frequency", each("Embedding EmbeddingBag", 7, 4, scale_grad_by_freq=True, call=looked_up))
# The other way round.
SPECTRAL = linear("spectral_norm", parametrizations.spectral_norm) | linear(
    "spectral_norm by hook", utils.spectral_norm
)
# Refused either way.
MAX_NORM = variant("with max_norm", each("Embedding EmbeddingBag", 7, 4, max_norm=0.5, call=looked_up))

# Base classes, containers, old aliases, parts of `Transformer`, and what a Trainer refuses when it is made.
OTHER_MODULES = """Module Container ModuleDict ModuleList ParameterDict ParameterList RNNBase RNNCellBase NLLLoss2d
    TransformerEncoder TransformerDecoder DataParallel SyncBatchNorm""".split()  # noqa: SIM905


# Each takes a Linear.
OPTIMIZERS = {
    name: lambda layer, name=name: getattr(optim, name)(layer.parameters(), lr=0.01)
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "Rprop")
} | {
    "SGD": lambda layer: optim.SGD(layer.parameters(), 0.01, momentum=0.9, nesterov=True),
    "RMSprop": lambda layer: optim.RMSprop(layer.parameters(), 0.01, momentum=0.5, centered=True),
    "Muon": lambda layer: optim.Muon([layer.weight]),
    "Adam with a tensor for its rate": lambda layer: optim.Adam(layer.parameters(), torch.tensor(0.01), amsgrad=True),
    "Adam with names": lambda layer: optim.Adam(layer.named_parameters()),
}
# LBFGS needs a closure, which is refused. SparseAdam has a recipe of its own.
OTHER_OPTIMIZERS = ["Optimizer", "LBFGS", "SparseAdam"]

# Each takes an SGD with momentum.
SCHEDULERS = {
    "LambdaLR": lambda sgd: lr_scheduler.LambdaLR(sgd, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda sgd: lr_scheduler.MultiplicativeLR(sgd, lambda step: 0.9),
    "StepLR": lambda sgd: lr_scheduler.StepLR(sgd, 4),
    "MultiStepLR": lambda sgd: lr_scheduler.MultiStepLR(sgd, [3, 8, 10]),
    "ConstantLR": lambda sgd: lr_scheduler.ConstantLR(sgd, total_iters=10),
    "LinearLR": lambda sgd: lr_scheduler.LinearLR(sgd, total_iters=10),
    "ExponentialLR": lambda sgd: lr_scheduler.ExponentialLR(sgd, 0.9),
    "PolynomialLR": lambda sgd: lr_scheduler.PolynomialLR(sgd, 20),
    "CosineAnnealingLR": lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 12),
    "CosineAnnealingWarmRestarts": lambda sgd: lr_scheduler.CosineAnnealingWarmRestarts(sgd, 2, 2),
    "CyclicLR": lambda sgd: lr_scheduler.CyclicLR(sgd, 0.01, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 13),
    "ReduceLROnPlateau": lambda sgd: lr_scheduler.ReduceLROnPlateau(sgd, patience=1, factor=0.8),
    "SequentialLR": lambda sgd: lr_scheduler.SequentialLR(sgd, _two_schedulers(sgd), [8]),
    "ChainedScheduler": lambda sgd: lr_scheduler.ChainedScheduler(_two_schedulers(sgd)),
    "SWALR": lambda sgd: swa_utils.SWALR(sgd, 0.01),
}


def _two_schedulers(sgd):
    return [SCHEDULERS["LinearLR"](sgd), SCHEDULERS["ExponentialLR"](sgd)]


def _halve(layer):
    utils.vector_to_parameters(utils.parameters_to_vector(layer.parameters()) * 0.9, layer.parameters())


def _prune_further(layer):
    prune.l1_unstructured(layer, "weight", 1)


# Each takes a Linear, after every inner loop.
TOOLS = {
    "clip_grad_norm_": lambda layer: utils.clip_grad_norm_(layer.parameters(), 0.01),
    "clip_grad_value_": lambda layer: utils.clip_grad_value_(layer.parameters(), 0.01),
    "clip_grads_with_norm_": lambda layer: utils.clip_grads_with_norm_(
        layer.parameters(), 0.01, utils.get_total_norm([each.grad for each in layer.parameters()])
    ),
    "vector_to_parameters": _halve,
    "pruning again": _prune_further,
}
