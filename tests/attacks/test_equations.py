"""Each method against a naive float64 version of its equations."""

import pytest
import torch

import crossgrad
from tests.attacks.naive import Naive, blur
from tests.networks import CLASSES, pictures, small_cnn

ANY_NORM = {
    "noise": lambda n: n.sign_steps(lambda u, d: n.noise(d, 0, normal=True)),
    "fgsm": lambda n: n.sign_steps(lambda u, d: n.G(u)),
    "bim": lambda n: n.sign_steps(lambda u, d: n.G(u), n.fixed_step(1)),
    "pgd": lambda n: n.pgd(),
    "mi-fgsm": lambda n: n.momentum(lambda u, d: n.G(u)),
    "ni-fgsm": lambda n: n.momentum(lambda u, d: n.G(u), nesterov=True),
    "dim": lambda n: n.momentum(lambda u, d: n.G(u, n.diverse(d, 0.5, 0))),
    "tim": lambda n: n.momentum(lambda u, d: blur(n.G(u), 15)),
    "sim": lambda n: n.momentum(lambda u, d: n.scaled(u)),
    "ti-dim": lambda n: n.momentum(n.ti_di(15, 0.5)),
    "ni-ti-dim": lambda n: n.momentum(n.ti_di(15, 0.5), nesterov=True),
    "taig-s": lambda n: n.sign_steps(lambda u, d: -n.IG(u, d), n.fixed_step(1)),
    "taig-r": lambda n: n.sign_steps(lambda u, d: -n.RIG(u, d), n.fixed_step(1)),
    "taig-r:points=5,sum=segments": lambda n: n.sign_steps(
        lambda u, d: -n.RIG(u, d, 5, segments=True), n.fixed_step(1)
    ),
    "vmi-fgsm:samples=3": lambda n: n.variance_tuned(lambda u, d: n.G(u), 3),
    "vni-fgsm:samples=3": lambda n: n.variance_tuned(lambda u, d: n.G(u), 3, nesterov=True),
    "sg:samples=3": lambda n: n.sign_steps(
        lambda u, d: sum(n.G(u + 15 / 255 * n.noise(d, i, normal=True)) for i in range(3))
    ),
    "di+mi+ig:points=4": lambda n: n.momentum(lambda u, d: -n.IG(u, d, 4, p=0.5)),
    "di:p=0.7+mi+rig:points=4": lambda n: n.momentum(lambda u, d: -n.RIG(u, d, 4, p=0.7)),
    "rig:points=3+vmi-fgsm:samples=2": lambda n: n.variance_tuned(lambda u, d: -n.RIG(u, d, 3), 2),
    "ai-fgtm:tanh=false": lambda n: n.ai_fgtm(lambda u, d: n.G(u), tanh=False),
}
LINF_ONLY = {
    "ai-fgtm": lambda n: n.ai_fgtm(lambda u, d: n.G(u)),
    "ai-fgtm:adam=false": lambda n: n.ai_fgtm(lambda u, d: n.G(u), adam=False),
    "ai-fgtm:rising=false": lambda n: n.ai_fgtm(lambda u, d: n.G(u), rising=False),
    "ti-di-aitm": lambda n: n.ai_fgtm(n.ti_di(9, 1)),
    "ti-di-aitm:kernel=15": lambda n: n.ai_fgtm(n.ti_di(15, 1)),
    "ni-ti-di-aitm": lambda n: n.ai_fgtm(n.ti_di(9, 1), nesterov=True),
}
SETTINGS = {
    "iterated": {},
    "one-step": {"steps": 1},
    "targeted": {"targeted": True},
    "ensemble": {"members": 2},
    "l2": {"norm": "l2", "eps": 1.5},
}


def compare(
    spec, equations, *, steps=3, targeted=False, members=1, norm="linf", eps=8 / 255, within=1e-9
):
    models = [small_cnn(seed=seed).double() for seed in range(members)]
    images, labels = pictures(2, dtype=torch.float64)
    targets = (labels + 2) % CLASSES if targeted else None
    ours = crossgrad.attack(
        models, images, labels, spec, eps=eps, norm=norm, steps=steps, targets=targets, batch_size=7
    )
    for index, label in enumerate(targets if targeted else labels):
        naive = Naive(
            models, images[index], label, eps=eps, steps=steps, targeted=targeted, norm=norm
        )
        torch.testing.assert_close(
            ours[index], equations(naive, images, index)[0], atol=within, rtol=0
        )


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("spec", ANY_NORM | LINF_ONLY)
def test_method_follows_its_equations(spec, setting):
    if setting == "l2" and spec in LINF_ONLY:
        with pytest.raises(crossgrad.InputError, match="Tanh part has no meaning in the l2 norm"):
            compare(spec, None, **SETTINGS[setting])
    else:
        compare(spec, lambda naive, *_: (ANY_NORM | LINF_ONLY)[spec](naive), **SETTINGS[setting])


@pytest.mark.parametrize("setting", SETTINGS)
def test_admix_follows_its_equations(setting):
    def admix(naive, images, index):
        # With two images of two classes, the partner can only be the other one.
        return naive.momentum(lambda u, d: naive.scaled(u, extra=0.2 * images[1 - index]))

    compare("admix", admix, **SETTINGS[setting])
