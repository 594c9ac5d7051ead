"""Tiny random models, batches and training tasks."""

import numpy as np
import torch

from capmill.features.bank import ClipFeatures, FeatureBank
from capmill.features.spec import FeatureSpec
from capmill.models.base import TrainingTask
from capmill.models.inputs import StreamShape, VideoBatch
from capmill.models.word_batches import Batch, build_token_matrix
from capmill.models.word_level import DataSpec
from capmill.settings.registry import load_model_class
from capmill.settings.training import TrainingSettings
from capmill.text.vocabulary import END, SPECIAL_TOKENS, Vocabulary

WORDS, POINTS, MAX_WORDS = 24, 4, 7
SIZES = {
    "rsfd": {"width": 16, "heads": 2, "feed_forward": 24, "dropout": 0, "segments": POINTS},
    "vmsg": {
        "width": 12,
        "embedding": 10,
        "visual_width": 6,
        "side_width": 4,
        "dropout": 0,
        "phrase_dropout": 0,
    },
}
STREAMS = {
    "image": StreamShape("vectors", 9),
    "category": StreamShape("category", 1),
    "audio": StreamShape("sound", 5),
}
VARIANTS = [
    ("rsfd", {}),
    ("rsfd", {"fad": False, "dss": False}),
    ("rsfd", {"layer_norm": True, "window": 9}),
    ("rsfd", {"category_labels": True, "labels": "ab"}),
    ("vmsg", {}),
    ("vmsg", {"suppressor": False, "contrastive": False}),
    ("vmsg", {"semantic_attention": False}),
    ("vmsg", {"aligner": False, "suppressor": False, "contrastive": False}),
]
VOCABULARY = Vocabulary(
    [*SPECIAL_TOKENS, *(f"w{n}" for n in range(WORDS - 4))],
    [1] * WORDS,
    [0] * 4 + [1, 2, 2, 2, 3] * 4,
    MAX_WORDS,
)
CAPTIONS = [[f"w{n} w{n + 1}" + f" w{k}" * k for k in range(3)] for n in range(3, 11)]


def tiny_model(name, seed=0, labels=(), stock_layers=False, **network):
    """Build a model with the CPU-optimised layers or, if `stock_layers`, those used on a GPU."""
    torch.manual_seed(seed)
    model_type = load_model_class(name)
    model = model_type(
        model_type.Settings(**SIZES[name] | network),
        DataSpec(STREAMS, POINTS, VOCABULARY, list(labels)),
    )
    with torch.no_grad():  # so that captions differ between videos, and end at different lengths
        for parameter in model.parameters():
            parameter.mul_(2)
        model.output.weight[END] *= 2
    return (model if stock_layers else model.placed(torch.device("cpu"))).eval()


def make_random_videos(count):
    streams = {name: torch.randn(count, POINTS, shape.width) for name, shape in STREAMS.items()}
    streams["category"] = torch.randint(400, (count, POINTS, 1)).float()
    streams["audio"][..., -1] = torch.randint(2, (count, 1))
    return VideoBatch(streams, torch.arange(count) % 3)


def random_clips(count):
    """Return inputs for `search`. The categories cycle through None, "a" and "b"."""
    streams = make_random_videos(count).streams
    return [
        ClipFeatures({name: x[n].numpy() for name, x in streams.items()}, [None, "a", "b"][n % 3])
        for n in range(count)
    ]


def make_batch(model, videos, tokens, negatives=None, bucketed=False, smoothing=0.0):
    negatives = negatives if model.wants_negatives else None
    return Batch(videos, tokens, model.layout(tokens, bucketed), negatives, smoothing)


def make_random_batch(model, lengths=(7, 6, 5, 3, 1), bucketed=False, smoothing=0.0):
    captions = [torch.randint(4, WORDS, (length,)).tolist() for length in lengths]
    tokens = torch.from_numpy(build_token_matrix(captions)).long()
    if bucketed:
        tokens = torch.nn.functional.pad(tokens, (0, MAX_WORDS + 2 - tokens.shape[1]))
    videos, negatives = make_random_videos(len(lengths)), make_random_videos(len(lengths))
    return make_batch(model, videos, tokens, negatives, bucketed, smoothing)


def make_tiny_task(name, network=(), device="cpu", **training):
    """Eight clips with CAPTIONS."""
    torch.manual_seed(0)
    clips, network = random_clips(len(CAPTIONS)), dict(network)
    network.pop("labels", None)
    return TrainingTask(
        load_model_class(name).Settings(**SIZES[name] | network),
        TrainingSettings(**{"epochs": 3, "batch_size": 7} | training),
        seed=5,
        streams={
            key: FeatureSpec(points=POINTS, kind=shape.kind) for key, shape in STREAMS.items()
        },
        features=FeatureBank(
            {key: [clip.streams[key].astype(np.float16) for clip in clips] for key in STREAMS},
            [clip.category for clip in clips],
        ),
        captions=CAPTIONS,
        vocabulary=VOCABULARY,
        starting_model=None,
        device=torch.device(device),
        precision="float32",
    )
