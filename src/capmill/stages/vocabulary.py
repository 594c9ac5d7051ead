"""The vocabulary and the frequency split, from training captions only."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.experiment import Experiment
from capmill.settings.text import TextSettings
from capmill.text.vocabulary import build_vocabulary


class VocabularySpec(Spec):
    corpus: Input[Path]
    text: TextSettings


def plan_job(plan: Plan, dataset: str, experiment: str) -> JobDefinition:
    resolved = plan.resolver.resolve_experiment(dataset, experiment)
    text = resolved.text if isinstance(resolved, Experiment) else TextSettings()
    spec = VocabularySpec(corpus=plan.require("corpus", dataset=dataset), text=text)
    return JobDefinition(spec, costs.estimate_text_cost(plan.summarise_dataset(dataset)))


def require_optional_vocabulary(plan: Plan, dataset: str, experiment: str) -> Path | None:
    if "train" not in plan.summarise_dataset(dataset).splits:
        return None
    return plan.require("vocabulary", dataset=dataset, experiment=experiment)


def run_job(spec: VocabularySpec) -> None:
    from capmill.text.store import write_vocabulary

    clips = [clip.captions for clip in read_corpus(spec.corpus).get_split("train")]
    if not clips:
        raise CapmillError("The training split is empty. Run `capmill check` to see why.")
    vocabulary, facts = build_vocabulary(clips, **spec.text.to_dict())
    if not facts["words"]:
        raise CapmillError(f"No word occurs {facts['min_count']} times. Lower `text.min_count`.")
    classes, truncated_count = facts["classes"], facts["cut_captions"]
    log.info(
        f"{facts['words']:,} words from {facts['captions']:,} captions: {classes['HFT']:,} of high "
        f"frequency, {classes['LFT']:,} of low and {classes['UMT']:,} unmarked."
        + (
            f" {truncated_count:,} captions are cut to {facts['max_words']} words."
            if truncated_count
            else ""
        )
    )
    write_vocabulary(spec.out, vocabulary, {"facts": facts})
