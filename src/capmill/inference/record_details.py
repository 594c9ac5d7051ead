"""The details of a journal record that do not depend on the model."""

from dataclasses import replace

from capmill.collections.rows import SHORT_SECONDS, JournalRecord
from capmill.video.frame_statistics import FrameStatistics
from capmill.video.plan import FramePlan


def add_statistics(
    record: JournalRecord, plan: FramePlan, statistics: FrameStatistics
) -> JournalRecord:
    """A blank clip loses its caption, which can only be invented."""
    conditions = {
        "blank": statistics.is_blank,
        "static": statistics.is_static,
        "short": record.caption.duration < SHORT_SECONDS,
    }
    caption = replace(
        record.caption,
        flags=[flag for flag, is_set in conditions.items() if is_set],
        width=plan.upright_size[0],
        height=plan.upright_size[1],
        frame_rate=round(plan.rate, 3),
        frame_count=plan.last - plan.first + 1,
        motion=round(statistics.motion, 4),
    )
    if statistics.is_blank:
        caption = replace(
            caption, caption=None, log_probability=None, confidence=None, alternatives=[]
        )
    thumbnail = record.thumbnail or statistics.thumbnail
    return replace(record, caption=caption, thumbnail=thumbnail, fingerprint=statistics.fingerprint)
