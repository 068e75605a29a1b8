"""Train a vision encoder on images alone, with differential privacy. Two views of an image form a pair.

It trains a small network from scratch. To tune a ViT, DINOv2 or ResNet instead, name it with --model.
"""

from dpclip import DPConfig
from dpclip.cli import Report, run_script
from dpclip.config import SMALL_NETWORK

# The run trains on `train` without its labels, and is scored by probes within `test`.
FASHION_MNIST = "zalando-datasets/fashion_mnist"


def train(config: DPConfig) -> Report:
    from dpclip import DPTrainer

    return DPTrainer(args=config).train()


if __name__ == "__main__":
    run_script(
        train,
        DPConfig,
        __doc__,
        model=SMALL_NETWORK,
        data=FASHION_MNIST,
        method="gcl",
        epsilon=10.0,
        output="runs/image-only",
    )
