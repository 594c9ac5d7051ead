"""One module for each Snakemake rule, with these members:

- a `Spec` subclass: the job's settings and paths
- `plan_job(plan, **wildcards)`: returns a `JobDefinition`; absent where other stages add the jobs
- `run_job(spec)` or `run_job(spec, threads)`: does the work
- `verify_output(path)`, optional: raises `CapmillError` for a damaged output, which is rebuilt

Planning imports these modules, so torch and other slow imports stay inside functions.
"""
