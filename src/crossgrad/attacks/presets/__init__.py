"""The methods that the literature names, and ours. Importing a module registers its names."""

from crossgrad.attacks.presets import (  # noqa: F401
    ai_fgtm,
    aoa,
    auto,
    backward,
    baselines,
    features,
    flatness,
    minimal,
    paths,
    taig,
    targeted,
    transforms,
)
