"""Helpers for the collection `archive`."""

import csv

from footage import MODEL

from capmill.plan.graph import Plan
from capmill.settings.config import load_config

TABLE = "results/archive_captions.csv"


def plan_jobs(config=None, stage="collect", **settings):
    collection = {"videos": "videos", "model": str(MODEL)} | settings
    plan = Plan(load_config({"collections": {"archive": collection}} | (config or {})))
    return plan.jobs[str(plan.require(stage, collection="archive"))].list_upstream()


def read_table(path=TABLE):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
