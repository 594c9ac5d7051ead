import os
from pathlib import Path

import pytest
from archives import plan_jobs

from capmill.inference.captioner import Captioner


@pytest.fixture
def build(here, monkeypatch):
    """A function that runs the jobs whose specs changed, and returns the captioned videos."""
    captioned, digests, original = [], {}, Captioner.generate_records

    def record_videos(self, remaining, *arguments, **options):
        captioned.extend(video.name for video in remaining.videos)
        return original(self, remaining, *arguments, **options)

    def run(config=None, stage="collect", **settings):
        captioned.clear()
        jobs = plan_jobs(config, stage, **settings)
        for job in sorted(jobs, key=lambda job: len(job.list_upstream())):
            if digests.get(job.output) != job.spec.digest or not os.path.exists(job.output):
                job.stage.run(type(job.spec).read(job.spec_file))
                digests[job.output] = job.spec.digest
        return sorted(captioned)

    monkeypatch.setattr(Captioner, "generate_records", record_videos)
    Path("videos/deep").mkdir(parents=True)
    return run
