"""Compare methods and budgets on your data. A sweep on private data spends privacy: pay for it with --account."""

from dpclip.cli import Report, run_script
from dpclip.config import CompareConfig


def sweep(config: CompareConfig) -> Report:
    from dpclip.comparison import compare

    return compare(config)


if __name__ == "__main__":
    run_script(sweep, CompareConfig, __doc__, model="google/siglip-base-patch16-224", output="runs/compare")
