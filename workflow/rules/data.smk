# The other rules inherit their command, resources and environment: from `corpus` (threaded), from
# `vocabulary` (one thread) or from `train` (a GPU, if there is one).
# capmill.plan reads each rule's first output from these files, so it must be a string literal.

job = session.create_rule("corpus")


rule corpus:
    """Annotations to a corpus."""
    input:
        stamp=job.get_input("stamp"),
    output:
        "results/{dataset}/corpus.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    threads: session.get_threads
    resources:
        **RESOURCES,
    conda:
        CPU_ENVIRONMENT
    shell:
        RUN_STAGE


job = session.create_rule("check")


use rule corpus as check with:
    """Validate the dataset before any extraction."""
    input:
        corpus=job.get_input("corpus"),
    output:
        "results/{dataset}/check.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("vocabulary")


use rule corpus as vocabulary with:
    """The vocabulary and the frequency split."""
    input:
        corpus=job.get_input("corpus"),
    output:
        directory("results/{dataset}/{experiment}/vocabulary.zarr"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    threads: 1


job = session.create_rule("weights")


use rule vocabulary as weights with:
    """Fetch pretrained weights here, so that nodes need no network."""
    input:
        stamp=job.get_input("stamp"),
    output:
        "results/_weights/{weights}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    localrule: True
    priority: 100


job = session.create_rule("frames")


use rule corpus as frames with:
    """Frame sampling for one shard."""
    input:
        clips=job.get_input("clips"),
    output:
        "results/{dataset}/_frames/{points}/{shard}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    priority: 1  # before any features job, which then extracts all shards


job = session.create_rule("frame_index")


use rule vocabulary as frame_index with:
    """All of an experiment's frame plans in one file."""
    input:
        shards=job.get_input("shards"),
    output:
        "results/{dataset}/{experiment}/frames.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("features")


use rule corpus as features with:
    """2D, 3D, category and audio features, or visual tokens, for one shard."""
    input:
        check=job.get_gate("check", ancient),
        frames=job.get_input("frames"),
        held_out_of=job.get_input("held_out_of"),
        weights=job.get_input("weights"),
    output:
        "results/{dataset}/_features/{streams}/{shard}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    # The job with the most streams goes first: its one pass serves the others too.
    priority: lambda wildcards: wildcards.streams.count("+")
    resources:
        **RESOURCES,
        share=session.get_share,
    conda:
        GPU_ENVIRONMENT


job = session.create_rule("imported")


use rule vocabulary as imported with:
    """One stream of features that the user already has."""
    input:
        corpus=job.get_gate("corpus", ancient),
    output:
        "results/{dataset}/_imported/{streams}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("gather")


use rule vocabulary as gather with:
    """The index of an experiment's features."""
    input:
        corpus=job.get_input("corpus"),
        check=job.get_input("check"),
        manifests=job.get_input("manifests"),
    output:
        "results/{dataset}/{experiment}/features.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
