"""Declare that the training and search code has the numerics versions in plan/numerics.json.

If a change alters a model's trained weights, or any model's captions, first raise the `version` of
that model or of `search` in that file.
"""

from capmill.plan.numerics import NUMERICS_FILE, compute_fingerprints, read_declared_numerics
from capmill.storage.files import write_json

if __name__ == "__main__":
    declared = read_declared_numerics()
    entries = {
        name: {"version": declared.get(name, {}).get("version", 1), "fingerprint": fingerprint}
        for name, fingerprint in compute_fingerprints().items()
    }
    write_json(NUMERICS_FILE, entries, indent=2)
