job = session.create_rule("caption")


use rule train as caption with:
    """Caption one shard of a collection."""
    input:
        stamp=job.get_input("stamp"),
        names=job.get_input("names"),
        model=job.get_input("model"),
        weights=job.get_input("weights"),
    output:
        "results/{collection}/_shards/{shard}.jsonl",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        collection="[^_/]+",


job = session.create_rule("collect")


use rule vocabulary as collect with:
    """A collection's table, subtitles and page."""
    input:
        shards=job.get_input("shards"),
    output:
        # Snakemake deletes a plain output before the job and after a failure, with any edits.
        # The subtitles are undeclared, because `update` of a directory fails after a kill.
        table=update("results/{collection}_captions.csv"),
        rows=update("results/{collection}_captions.jsonl"),
        page=update("results/{collection}_captions.html"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        collection="[^_/]+",
    # A failed cluster job would consume the backup of `update`, and then lose its outputs.
    localrule: True


job = session.create_rule("cut")


use rule corpus as cut with:
    """Encode one shard's clips for a collection's export."""
    input:
        table=job.get_input("table"),
        shards=job.get_input("shards"),
    output:
        "results/{collection}/_cuts/{shard}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        collection="[^_/]+",


job = session.create_rule("export")


use rule vocabulary as export with:
    """A collection as a training set, in results/{collection}_export."""
    input:
        cuts=job.get_input("cuts"),
    output:
        # The directory is undeclared, because Snakemake would delete it with any edited captions.
        "results/{collection}/export.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        collection="[^_/]+",


# So the directory's path is a target by being a rule's name.
for collection_name in session.snapshot.collections:
    for spelling in ("results/{}_export", "results/{}_export/", "./results/{}_export", "./results/{}_export/"):

        rule:
            name:
                spelling.format(collection_name)
            input:
                f"results/{collection_name}/export.json",
            localrule: True
