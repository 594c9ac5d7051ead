"""All of capmill's use of Snakemake's undocumented `workflow` attributes.

No supported call gives these. tests/workflow/test_snakemake_state.py fails if one changes.
"""

from typing import Any


class SnakemakeState:
    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.is_main_process: bool = workflow.is_main_process  # False in a cluster job
        self.is_dry_run: bool = workflow.output_settings.dryrun
        self.uses_conda = bool(workflow.deployment_settings.deployment_method)
        self.log_handlers: list[object] = list(workflow.logger_manager.get_log_handlers())

    # The rest is available only after the Snakefile has been parsed.

    def is_remote(self) -> bool:
        return bool(self._workflow.non_local_exec)

    def get_core_count(self) -> int | None:
        return self._workflow.resource_settings.cores

    def list_targets(self) -> list[str]:
        return list(self._workflow.dag_settings.targets)

    def force_output(self, path: str) -> None:
        self._workflow.dag.forcefiles.add(path)

    def list_pending_output_groups(self) -> list[list[str]]:
        """The outputs of each job that will run."""
        return [list(map(str, job.output)) for job in self._workflow.dag.needrun_jobs()]

    def list_pending_outputs(self) -> dict[str, bool]:
        """For each output of the jobs that will run: whether its job is forced."""
        dag = self._workflow.dag
        jobs = dag.needrun_jobs()
        return {str(path): dag.reason(job).forced for job in jobs for path in job.output}
