"""Where each method comes from."""

BYUN_2023 = (
    "Byun et al., Introducing Competition to Boost the Transferability of Targeted Adversarial "
    "Examples through Clean Feature Mixup, CVPR 2023"
)
CHEN_2024 = (
    "Chen et al., Rethinking Model Ensemble in Transfer-based Adversarial Attacks, ICLR 2024"
)
DONG_2018 = "Dong et al., Boosting Adversarial Attacks with Momentum, CVPR 2018"
DONG_2019 = (
    "Dong et al., Evading Defenses to Transferable Adversarial Examples by Translation-Invariant "
    "Attacks, CVPR 2019"
)
GE_2023 = (
    "Ge et al., Boosting Adversarial Transferability by Achieving Flat Local Maxima, NeurIPS 2023"
)
GOODFELLOW_2015 = "Goodfellow et al., Explaining and Harnessing Adversarial Examples, ICLR 2015"
GUO_2025 = (
    "Guo et al., Boosting Adversarial Transferability through Augmentation in Hypothesis Space, "
    "CVPR 2025"
)
HUANG_2022 = (
    "Huang and Kong, Transferable Adversarial Attack based on Integrated Gradients, ICLR 2022"
)
KURAKIN_2016 = "Kurakin et al., Adversarial Examples in the Physical World, 2016"
LIN_2020 = (
    "Lin et al., Nesterov Accelerated Gradient and Scale Invariance for Adversarial Attacks, ICLR "
    "2020"
)
LIN_2024 = (
    "Lin et al., Boosting Adversarial Transferability across Model Genus by Deformation-Constrained"
    " Warping, AAAI 2024"
)
LI_2023 = (
    "Li et al., Improving Adversarial Transferability via Intermediate-level Perturbation Decay, "
    "NeurIPS 2023"
)
LONG_2022 = "Long et al., Frequency Domain Model Augmentation for Adversarial Attack, ECCV 2022"
MADRY_2018 = (
    "Madry et al., Towards Deep Learning Models Resistant to Adversarial Attacks, ICLR 2018"
)
MA_2023 = (
    "Ma et al., Transferable Adversarial Attack for Both Vision Transformers and Convolutional "
    "Networks via Momentum Integrated Gradients, ICCV 2023"
)
QIU_2024 = (
    "Qiu et al., Boosting Adversarial Transferability with Low-Cost Optimization via Maximin "
    "Expected Flatness, arXiv:2405.16181"
)
REN_2025 = (
    "Ren et al., Improving Integrated Gradient-based Transferable Adversarial Examples by Refining "
    "the Integration Path, AAAI 2025"
)
WANG_2021_ADMIX = (
    "Wang et al., Admix: Enhancing the Transferability of Adversarial Attacks, ICCV 2021"
)
WANG_2021_FIA = "Wang et al., Feature Importance-aware Transferable Adversarial Attacks, ICCV 2021"
WANG_2021_VT = (
    "Wang and He, Enhancing the Transferability of Adversarial Attacks through Variance Tuning, "
    "CVPR 2021"
)
WANG_2023_BPA = (
    "Wang et al., Rethinking the Backward Propagation for Adversarial Transferability, NeurIPS 2023"
)
WANG_2023_SIA = (
    "Wang et al., Structure Invariant Transformation for better Adversarial Transferability, ICCV "
    "2023"
)
WANG_2024_BFA = (
    "Wang et al., Improving the Transferability of Adversarial Examples through Black-box Feature "
    "Attacks, Neurocomputing 2024"
)
WANG_2024_BSR = (
    "Wang et al., Boosting Adversarial Transferability by Block Shuffle and Rotation, CVPR 2024"
)
WANG_2024_GI = (
    "Wang et al., Boosting the Transferability of Adversarial Attacks with Global Momentum "
    "Initialization, Expert Systems with Applications 2024"
)
WEI_2022 = "Wei et al., Towards Transferable Adversarial Attacks on Vision Transformers, AAAI 2022"
WU_2020_SG = (
    "Wu and Zhu, Towards Understanding and Improving the Transferability of Adversarial Examples in"
    " Deep Neural Networks, ACML 2020"
)
XIE_2019 = (
    "Xie et al., Improving Transferability of Adversarial Examples with Input Diversity, CVPR 2019"
)
ZHANG_2022 = (
    "Zhang et al., Improving Adversarial Transferability via Neuron Attribution-Based Attacks, CVPR"
    " 2022"
)
ZHANG_2023 = (
    "Zhang et al., Transferable Adversarial Attacks on Vision Transformers with Token Gradient "
    "Regularization, CVPR 2023"
)
ZHAO_2021 = (
    "Zhao et al., On Success and Simplicity: A Second Look at Transferable Targeted Attacks, "
    "NeurIPS 2021"
)
ZHU_2024 = (
    "Zhu et al., Learning to Transform Dynamically for Better Adversarial Transferability, CVPR "
    "2024"
)
ZOU_2022 = (
    "Zou et al., Making Adversarial Examples More Transferable and Indistinguishable, AAAI 2022"
)
