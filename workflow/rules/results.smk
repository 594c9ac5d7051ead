job = session.create_rule("score")


use rule corpus as score with:
    """BLEU-4, METEOR, ROUGE-L and CIDEr for one seed."""
    input:
        corpus=job.get_input("corpus"),
        vocabulary=job.get_input("vocabulary"),
        captions=job.get_input("captions"),
        validation=job.get_input("validation"),
    output:
        scores="results/{dataset}/{experiment}/seed{seed}/scores.json",
        per_clip="results/{dataset}/{experiment}/seed{seed}/scores.csv",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    threads: 2
    resources:
        **RESOURCES,
        share=session.get_share,


job = session.create_rule("references")


use rule train as references with:
    """SigLIP's vectors of the validation and test clips, and of their references."""
    input:
        corpus=job.get_input("corpus"),
        manifests=job.get_input("manifests"),
    output:
        references="results/{dataset}/_meaning/references.json",
        vectors="results/{dataset}/_meaning/references.safetensors",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("meaning")


use rule train as meaning with:
    """SigLIP-S and RefSigLIP-S for one seed."""
    input:
        references=job.get_input("references"),
        vectors=job.get_input("vectors"),
        captions=job.get_input("captions"),
        validation=job.get_input("validation"),
    output:
        scores="results/{dataset}/{experiment}/seed{seed}/meaning.json",
        per_clip="results/{dataset}/{experiment}/seed{seed}/meaning.csv",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("result")


use rule vocabulary as result with:
    """An experiment's result, over its seeds."""
    input:
        corpus=job.get_input("corpus"),
        check=job.get_input("check"),
        vocabulary=job.get_input("vocabulary"),
        features=job.get_input("features"),
        scores=job.get_input("scores"),
        baseline_scores=job.get_input("baseline_scores"),
        meanings=job.get_input("meanings"),
        baseline_meanings=job.get_input("baseline_meanings"),
    output:
        "results/{dataset}_{experiment}.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        experiment=rf"(?!(?:{TABLES})\.json$)[^_/]+",
