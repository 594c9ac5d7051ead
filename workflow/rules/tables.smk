job = session.create_rule("table")


use rule vocabulary as table with:
    """The rows of a table or a sweep, with paired tests, also for spreadsheets and papers."""
    input:
        results=job.get_input("results"),
        scores=job.get_input("scores"),
    output:
        table="results/{dataset}_{table}.json",
        exports=multiext("results/{dataset}_{table}", ".csv", ".md", ".tex"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark


job = session.create_rule("report")


use rule corpus as report with:
    """The page, and its table for spreadsheets and papers."""
    input:
        corpus=job.get_input("corpus"),
        vocabulary=job.get_input("vocabulary"),
        results=job.get_input("results"),
        scores=job.get_input("scores"),
        words=job.get_input("words"),
        cached=job.get_input("cached"),
    output:
        page="results/{dataset}_report.html",
        exports=multiext("results/{dataset}_report", ".csv", ".md", ".tex"),
    params:
        spec=job.get_spec,
    log:
        job.log,
    benchmark:
        job.benchmark
