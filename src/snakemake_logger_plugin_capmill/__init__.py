"""Shows a capmill run: its plan, a bar for each running job, results, and errors.

Snakemake finds this package by its name and imports it for any workflow, so it loads the rest
only when it is to show a run.
"""

import logging
from dataclasses import dataclass, field

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.settings import LogHandlerSettingsBase

# Each of these flags selects Snakemake's own output.
_NATIVE_FLAGS = "dryrun verbose quiet printshellcmds debug_dag show_failed_logs".split()


@dataclass
class LogHandlerSettings(LogHandlerSettingsBase):
    off: bool = field(
        default=False, metadata={"help": "Show Snakemake's own output in place of capmill's."}
    )


class LogHandler(LogHandlerBase):
    writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    def __post_init__(self) -> None:
        flags, is_off = self.common_settings, getattr(self.settings, "off", False)
        # capmill.plan.session reads this attribute by its name.
        self.follows_logs = not (is_off or any(getattr(flags, flag) for flag in _NATIVE_FLAGS))
        if self.follows_logs:
            from snakemake_logger_plugin_capmill.display import Display

            self._display = Display(colour=not flags.nocolor)

    @property
    def writes_to_stream(self) -> bool:
        """Where this is false, Snakemake adds its own handler."""
        return self.follows_logs

    def emit(self, record: logging.LogRecord) -> None:
        if self.follows_logs:
            self._display.handle(record)

    def close(self) -> None:
        if self.follows_logs:
            self._display.close()
        super().close()
