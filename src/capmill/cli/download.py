"""capmill download"""

from pathlib import Path

from capmill.datasets.download import download_dataset


def run(dataset: str) -> None:
    download_dataset(dataset, Path("data", dataset))
    print(f"{dataset} is in data/{dataset}. Next: snakemake --cores 8 results/{dataset}_rsfd.json")
