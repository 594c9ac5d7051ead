# capmill: from raw videos to captions and their scores. Bare `snakemake` lists the targets.
#
#   results/{dataset}_{experiment}.json     scores, and all that is needed to repeat them
#   results/{dataset}_{table}.json          several experiments side by side; also .csv, .md and .tex
#   results/{dataset}_report.html           the page; .csv, .md and .tex hold its table
#   results/{dataset}/
#       corpus.json  check.json
#       _frames/  _features/  _imported/    one manifest a shard; the features are in the cache
#       _meaning/                           the references, embedded for the scores of meaning
#       {experiment}/
#           vocabulary.zarr  frames.json  features.json
#           seed{seed}/
#               trained/  model/  tensorboard/  replaced/
#               captions.json  validation.json  words.json  scores.json  scores.csv
#               _search.json                a copy of the captions, reused while their key holds
#               meaning.json  meaning.csv
#   results/{collection}_captions.csv       a directory of videos, captioned; also .jsonl and .html
#   results/{collection}/
#       subtitles/  transcripts/
#       _thumbnails/  _shards/              the journals of the shards' work are in the cache
#       _index.sqlite  _duplicates.json     for search and review, and for the export
#       export.json  _cuts/  _clips/        the export's summary, and its encoded clips
#       edited/  _outputs.json              outputs that you edited, and the checksums that show it
#   results/{collection}_export/            the clips that pass its filters, as a training set
#   results/_weights/  results/_logs/  results/_edited/
#
# Each rule runs the module of its name in capmill.stages, which also plans the job's spec and
# inputs from config.yaml.


include: "workflow/rules/common.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/models.smk"
include: "workflow/rules/results.smk"
include: "workflow/rules/tables.smk"
include: "workflow/rules/collections.smk"


rule targets:
    """List what can be built."""
    params:
        text=lambda wildcards: format_overview(session.plan),
    log:
        "results/_logs/targets.log",
    default_target: True
    localrule: True
    conda:
        CPU_ENVIRONMENT
    shell:
        "echo {params.text:q}"
