"""Real pretrained weights, against their reference pipelines and against recorded values."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.plain_extract import PlainExtractor, sampled
from capmill.features.extractor import Extractor
from capmill.features.spec import FeatureSpec, get_stated_weights
from capmill.features.weights import pin_weights
from capmill.settings.features import Stream
from capmill.settings.registry import get_backbone_entry
from capmill.storage.features import FEATURES_VERSION
from capmill.video.plan import plan_windows
from capmill.video.views import decode_views
from capmill.video.workers import WorkerPool

HERE = Path(__file__).parent
CLIP = str(HERE / "known.mp4")


@pytest.fixture(scope="module")
def extract_features():
    with WorkerPool(1, 120) as workers:
        extractor = Extractor(torch.device("cpu"), 1)

        def extract(name, path=CLIP, precision="float32", output="features"):
            weights, kind = (
                pin_weights(get_stated_weights(Stream(backbone=name))),
                get_backbone_entry(name).kind,
            )
            source = FeatureSpec(weights=weights, precision=precision, points=8, kind=kind)
            source = source.with_output(output)
            (plan,) = plan_windows(path, 8)
            decode = partial(workers.call, decode_views, plan)
            inputs = extractor.decode_inputs(plan, [source], lambda views: decode(views)[0])
            [[(_, arrays)]] = extractor.extract_batches(lambda _: inputs, [[plan]])
            return arrays[source].astype(np.float32)

        yield extract


def project_randomly(vectors):
    """Four random projections for each point, which any change to the vector would move."""
    directions = np.random.RandomState(0).normal(size=(vectors.shape[1], 4))
    return (
        (vectors @ directions / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9))
        .round(4)
        .tolist()
    )


@pytest.mark.parametrize("name", ["grid", "audio", "resnet50", "xclip", "siglip"])
def test_features_change_only_with_features_version(extract_features, name):
    """If this fails, stores hold other numbers: raise FEATURES_VERSION, and record the new ones."""
    recorded = json.loads((HERE / "known.json").read_text())[str(FEATURES_VERSION)]
    np.testing.assert_allclose(project_randomly(extract_features(name)), recorded[name], atol=0.01)


def compute_cosines(a, b):
    return torch.cosine_similarity(torch.as_tensor(a), torch.as_tensor(b))


def test_light_feature_set_matches_reference_pipelines(extract_features):
    reference = PlainExtractor(torch.device("cpu"))
    expected = reference.features(*reference.pixels(CLIP))
    assert compute_cosines(extract_features("resnet50"), expected["image"]).min() > 0.999
    assert compute_cosines(extract_features("xclip"), expected["motion"]).min() > 0.999


def test_a_timm_model_by_name_equals_timms_own_pipeline(extract_features):
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = network(torch.stack([transform(frame) for frame in sampled(CLIP)]))
    for name in ("resnet18", "timm/resnet18.a1_in1k"):
        assert compute_cosines(extract_features(name), expected).min() > 0.999


def test_siglip_matches_transformers(extract_features):
    from transformers import AutoImageProcessor, SiglipVisionModel

    repository = "google/siglip-base-patch16-224"
    pixels = AutoImageProcessor.from_pretrained(repository)(
        sampled(CLIP)[:2], return_tensors="pt"
    ).pixel_values
    with torch.no_grad():
        assert (
            compute_cosines(
                extract_features("siglip")[:2],
                SiglipVisionModel.from_pretrained(repository)(pixels).pooler_output,
            ).min()
            > 0.999
        )


@pytest.mark.parametrize("name", ["resnet50", "xclip"])
def test_bfloat16_stays_close(extract_features, name):
    assert (
        compute_cosines(extract_features(name, precision="bfloat16"), extract_features(name)).min()
        > 0.99
    )


def test_category_matches_xclip_prediction(extract_features, data):
    from torchvision.models.video import R3D_18_Weights
    from transformers import AutoTokenizer

    reference, path = (
        PlainExtractor(torch.device("cpu")),
        str(data / "msrvtt-mini/videos/video7021.mp4"),
    )
    names = R3D_18_Weights.KINETICS400_V1.meta["categories"]
    actual = extract_features("xclip", path, output="category")
    assert actual.shape == (8, 1) and "ball" in names[int(actual[0, 0])]
    candidate_labels = [names[int(actual[0, 0])], *(name for name in names if "ball" in name)]
    tokens = AutoTokenizer.from_pretrained("microsoft/xclip-base-patch32")(
        candidate_labels, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        scores = reference.xclip(
            **tokens,
            pixel_values=reference.processor(sampled(path), return_tensors="pt").pixel_values,
        )
    assert candidate_labels[scores.logits_per_video.argmax()] == candidate_labels[0]
