"""Fine-tune SigLIP on chest X-rays and their reports, with each patient protected, and put noisy scores on the card.

It reads the table that chest_xray_table.py makes. It has run on made-up files only.
"""

from dataclasses import replace
from pathlib import Path

from dpclip import DPConfig
from dpclip.cli import Report, run_script


def train(config: DPConfig) -> Report:
    from dpclip import DPTrainer

    if not config.labels and (findings := Path(f"{str(config.data).removesuffix('.parquet')}.labels.txt")).is_file():
        config = replace(config, labels=str(findings))
    return DPTrainer(args=config).train()


if __name__ == "__main__":
    run_script(
        train,
        DPConfig,
        __doc__,
        model="google/siglip-base-patch16-224",
        data="runs/xray.parquet",
        unit_column="patient",
        templates=("a chest x-ray showing {}.",),
        method="auto",
        eval_fraction=0.2,
        private_scores=True,
        blend="auto",
        output="runs/xray",
        cache_dir="runs/cache",
    )
