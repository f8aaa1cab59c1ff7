"""MI-FGSM against torchattack on each family of networks, at several sizes and batches.

    python benchmarks/families.py

Each of our timings is a whole `crossgrad.attack` call, with preparation. Weights are random.
"""

import argparse
from functools import partial

import timm
import torch
import torchattack
from timing import describe_machine, interleave, interval

import crossgrad

# Name, side, and (images, steps) of each case.
LARGE, SMALL = [(1, 10), (8, 2)], [(1, 10), (256, 1)]
CASES = [
    ("resnet18", 224, LARGE),
    ("resnet50", 224, LARGE),
    ("densenet121", 224, LARGE),
    ("inception_v3", 299, LARGE),
    ("mobilenetv2_100", 224, LARGE),
    ("vgg16", 224, [(1, 10), (8, 1)]),
    ("vit_small_patch16_224", 224, LARGE),
    ("resnet18", 32, SMALL),
    ("resnet50", 32, SMALL),
    ("densenet121", 32, SMALL),
    ("mobilenetv2_100", 32, SMALL),
    ("resnet50", 224, [(1, 1)]),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="cases whose name and side hold this")
    given = parser.parse_args()
    describe_machine()
    for name, side, batches in CASES:
        if given.only not in f"{name}@{side}":
            continue
        network = timm.create_model(name).eval()
        for count, steps in batches:
            images, labels = torch.rand(count, 3, side, side), torch.zeros(count, dtype=int)
            contenders = {
                "ours": partial(crossgrad.attack, network, images, labels, "mi-fgsm", steps=steps),
                "peer": partial(torchattack.MIFGSM(network, steps=steps), images, labels),
            }
            for warm_up in (crossgrad.attack, lambda n, x, y, _: torchattack.FGSM(n)(x, y)):
                warm_up(network, images[:1], labels[:1], "fgsm")
            seconds = interleave(contenders, given.rounds)
            each = interval(1000 * seconds["ours"] / (count * steps), ".1f")
            ratio = interval(seconds["peer"] / seconds["ours"])
            print(f"{name}@{side}, {count} x {steps}: {each} ms a gradient; {ratio}x", flush=True)


if __name__ == "__main__":
    main()
