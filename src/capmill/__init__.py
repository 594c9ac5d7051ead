"""Video captioning from raw clips to published scores."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capmill.inference.captioner import Captioner
    from capmill.inference.collection_search import Collection

__all__ = ["Captioner", "Collection", "__version__"]
__version__ = "0.5.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which planning and `capmill --help` must not pay.
    if name == "Captioner":
        from capmill.inference.captioner import Captioner

        return Captioner
    if name == "Collection":
        from capmill.inference.collection_search import Collection

        return Collection
    raise AttributeError(name)
