"""Fine-tune SigLIP on COCO's captions with differential privacy. Swap in your own data with --data."""

from dpclip import DPConfig
from dpclip.cli import Report, run_script

# Karpathy's splits, one row a caption. The run trains on `train` and is scored on `validation`.
COCO = "jxie/coco_captions"


def train(config: DPConfig) -> Report:
    from dpclip import DPTrainer
    from dpclip.training.forecast import forecast

    if config.data == COCO:  # say what is ahead before a download of about 20 GB
        forecast(config, units=113_287, scored_images=5_000, captions_each=5)
    return DPTrainer(args=config).train()


if __name__ == "__main__":
    run_script(
        train,
        DPConfig,
        __doc__,
        model="google/siglip-base-patch16-224",
        data=COCO,
        method="gcl",
        epsilon=8.0,
        output="runs/coco",
        cache_dir="runs/cache",
    )
