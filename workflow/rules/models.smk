job = session.create_rule("train")


use rule corpus as train with:
    """Train one seed."""
    input:
        corpus=job.get_input("corpus"),
        vocabulary=job.get_input("vocabulary"),
        features=job.get_input("features"),
        starting_model=job.get_input("starting_model"),
    output:
        directory("results/{dataset}/{experiment}/seed{seed}/trained"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    resources:
        **RESOURCES,
        share=session.get_share,
    conda:
        GPU_ENVIRONMENT


job = session.create_rule("model")


use rule vocabulary as model with:
    """Assemble the model directory."""
    input:
        corpus=job.get_input("corpus"),
        features=job.get_input("features"),
        trained=job.get_input("trained"),
        members=job.get_input("members"),
        language_model=job.get_input("language_model"),
    output:
        directory("results/{dataset}/{experiment}/seed{seed}/model"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("search")


use rule train as search with:
    """Caption the validation and test clips with a model directory."""
    input:
        corpus=job.get_input("corpus"),
        features=job.get_input("features"),
        model=job.get_input("model"),
    output:
        captions="results/{dataset}/{experiment}/seed{seed}/captions.json",
        validation="results/{dataset}/{experiment}/seed{seed}/validation.json",
        words="results/{dataset}/{experiment}/seed{seed}/words.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        experiment=rf"(?!(?:{PREDICTIONS})/)[^_/]+",


job = session.create_rule("predictions")


use rule vocabulary as predictions with:
    """Take the captions from a file that was made elsewhere."""
    input:
        corpus=job.get_input("corpus"),
    output:
        captions="results/{dataset}/{experiment}/seed{seed}/captions.json",
        validation="results/{dataset}/{experiment}/seed{seed}/validation.json",
        words="results/{dataset}/{experiment}/seed{seed}/words.json",
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
    wildcard_constraints:
        experiment=PREDICTIONS,
