"""Whether a model learns from captions that come after shared filler, as a report's conclusion does."""

import argparse
import tempfile
from pathlib import Path

from datasets import Dataset
from pyarrow import parquet
from transformers import AutoTokenizer

from dpclip import DPConfig, DPTrainer
from dpclip.data.table import in_memory
from dpclip.utils.tables import table

FILLER = (
    "This report was prepared by the imaging department for the referring office. "
    "The picture was taken with the standard equipment and stored in the usual way. "
    "No earlier picture was available for comparison at the time of writing. "
    "The quality of the picture is adequate for the purpose of this examination. "
    "The reader has reviewed the whole picture and agrees with the description below. "
    "Please contact the department if you have any questions about this report. "
    "All times are given in local time, and the text has been signed electronically. "
    "A copy has been sent to the archive."
)


def with_filler(file: Path) -> Dataset:
    rows = in_memory(parquet.read_table(file))
    return rows.select_columns(["image"]).add_column("caption", [f"{FILLER} {own[0]}" for own in rows["captions"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="train and validation.parquet, with lists in `captions`; the first is used",
    )
    parser.add_argument("--cache-dir", required=True, help="both runs share the images' embeddings")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    options = parser.parse_args()
    print(f"The filler has {len(AutoTokenizer.from_pretrained(options.model).tokenize(FILLER))} tokens.")
    train, held_out = (with_filler(options.data / f"{split}.parquet") for split in ("train", "validation"))
    rows = []
    for long_text in ("windows", "cut"):
        with tempfile.TemporaryDirectory() as output:
            config = DPConfig(
                method="anchored",
                epsilon=8,
                long_text=long_text,
                image_size=112,
                own_size=False,
                cache_dir=options.cache_dir,
                output=output,
            )
            result = DPTrainer(options.model, config, train, held_out).train().to_json()
        for model in ("base", "tuned"):
            recalls = ([result[model][f"{side}_retrieval_recall@{k}"] for side in ("image", "text")] for k in (1, 10))
            rows.append([long_text, model, *(f"{50 * sum(both):.1f}" for both in recalls)])
    print(table(["--long-text", "Model", "Recall@1", "Recall@10"], rows))


if __name__ == "__main__":
    main()
