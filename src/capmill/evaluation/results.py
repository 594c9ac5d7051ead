"""The stored records of an evaluation: a dataset's checks, each run's scores, the result, and tables."""

from pathlib import Path

from pydantic import ConfigDict, model_validator

from capmill.datasets.problems import Problem
from capmill.features.index import ExcludedClip
from capmill.features.spec import FeatureSpec, Weights
from capmill.models.card import TrainingRecord
from capmill.storage.files import Json
from capmill.storage.migrations import migrate_split_size
from capmill.storage.records import FrozenModel, Record

Metrics = dict[str, float]  # by name, times 100
Intervals = dict[str, tuple[float, float]]


class CheckReport(Record):
    """check.json: a dataset's sizes, and its warnings."""

    INDENT = 1

    splits: dict[str, dict[str, int]]
    problems: list[Problem]


class SplitScores(FrozenModel):
    metrics: Metrics
    signature: str
    clips: list[str]
    statistics: list[list[float]]  # for each clip, the counts from which any resample is scored


class Wording(FrozenModel):
    recall: dict[str, float | None]  # by frequency class
    precision: dict[str, float | None]
    vocabulary_used: float
    distinct: float
    novel: float | None
    length: float
    commonest: float


class RunScores(SplitScores, Record):
    """Of the test clips, and of the validation clips if they have captions."""

    wording: Wording
    validation: SplitScores | None = None


class ReferenceEmbeddings(Record):
    """Metadata of the reference embeddings in the file at `get_vectors_path`."""

    source: FeatureSpec
    counts: dict[str, int]  # how many references each clip has, in the order of the vectors

    @staticmethod
    def get_vectors_path(path: Path) -> Path:
        return path.with_suffix(".safetensors")


class RunMeaning(SplitScores, Record):
    """The scores of meaning, of the clips that have both a caption and frames."""

    model: Weights
    validation: SplitScores | None


class Run(FrozenModel):
    seed: int
    metrics: Metrics
    validation: Metrics | None = None
    model: str | None  # its directory; None for captions that were made elsewhere
    model_digest: str | None = None
    captions: str
    scores: str
    meaning: str | None = None  # the file of its scores of meaning
    wording: Wording
    training: TrainingRecord | None


class PairedTest(FrozenModel):
    gain: Metrics
    interval: Intervals
    p: Metrics
    covers_seeds: bool


class Baseline(FrozenModel):
    experiment: str
    test: PairedTest | None  # None if the two were scored on different clips


class Meaning(FrozenModel):
    metrics: Metrics
    spread: Metrics | None
    interval: Intervals
    validation: Metrics | None
    clips: int
    signature: str
    model: Weights
    chose_captions: bool  # the search reranked with this same model, which biases these scores
    test: PairedTest | None  # against the result's baseline


class SplitSize(FrozenModel):
    videos: int
    clips: int
    captions: int

    _migrate = model_validator(mode="before")(staticmethod(migrate_split_size))


class VocabularySummary(FrozenModel):
    """Extra fields count truncated captions, unknown words and each frequency class."""

    model_config = ConfigDict(extra="allow")

    words: int
    min_count: int
    max_words: int


class DataSummary(FrozenModel):
    splits: dict[str, SplitSize]
    seeded_split: bool
    left_out: list[ExcludedClip]
    damaged: dict[str, list[str]]
    vocabulary: VocabularySummary | None


class Rerankers(FrozenModel):
    """The pretrained models that helped the search to choose its captions."""

    match: Weights | None = None
    fluency: Weights | None = None


class Result(Record):
    INDENT = 1

    dataset: str
    experiment: str
    metrics: Metrics
    spread: Metrics | None
    interval: Intervals
    validation: Metrics | None = None
    meaning: Meaning | None = None
    split: str
    clips: int
    signature: str
    baseline: Baseline | None
    wording: Wording
    notes: list[str]
    benchmark: str | None
    differences_from_paper: list[str]
    runs: list[Run]
    data: DataSummary
    settings: Json
    backbones: Json
    rerankers: Rerankers = Rerankers()
    main_metric: str = "CIDEr"  # sweeps are ranked, and the best row is named, by this one
    reference_model: str | None = None  # the model that wrote the references, if one did
    digests: dict[str, str]

    @property
    def standard_split(self) -> str | None:
        """The benchmark whose whole test split was scored, if any."""
        return self.benchmark if self.clips == self.data.splits["test"].clips else None


class RowDefinition(FrozenModel):
    """An experiment's row in a table, as the config defines it."""

    name: str
    title: str
    is_shipped: bool = False  # only then may a paper's figure of the same name stand beside it
    baseline: str | None = None
    sweep: str | None = None
    swept: Json = {}  # the value of each key that its sweep varies


class WorkflowStep(FrozenModel):
    """One job behind a report's rows, or one for each shard."""

    stage: str
    subject: str  # the experiment, backbone or other target of the job
    outputs: list[Path]
    benchmarks: list[Path]  # where Snakemake records each job's time and memory
    rows: list[str]  # the rows that depend on it


class TableRow(RowDefinition):
    result: str  # its file
    seeds: int
    metrics: Metrics
    spread: Metrics | None
    interval: Intervals
    validation: Metrics | None
    signature: str
    test: PairedTest | None
    meaning: Meaning | None  # with its test against this row's baseline
    paper: Metrics | None
    rank: int | None  # in its sweep, by its validation score
    chosen: bool


class Table(Record):
    INDENT = 1

    rows: list[TableRow]


def describe_model_labels(model: str) -> str:
    return (
        f"The references are model-labelled, by {model}, so the scores measure agreement with that "
        "model and not correctness."
    )
