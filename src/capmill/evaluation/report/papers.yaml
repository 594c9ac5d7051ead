# BLEU-4, METEOR, ROUGE-L and CIDEr, as printed in
#   Zhong et al., "Refined Semantic Enhancement towards Frequency Diffusion for Video Captioning"
#   Yang et al., "VMSG: a video caption network based on multimodal semantic grouping and semantic attention"

backbones:
  rsfd: {image: resnet101, motion: hara_resnext101}
  vmsg: {image: resnet152, motion: hara_resnet101, category: hara_resnet101}

experiments:
  msrvtt:
    arb: [42.1, 29.1, 61.2, 51.1]
    arb-fad: [43.0, 29.2, 62.0, 52.9]
    arb-dss: [42.5, 29.2, 61.6, 52.2]
    rsfd: [43.4, 29.3, 62.3, 53.1]
    rsfd-window-3: [42.5, 29.2, 61.6, 52.2]
    rsfd-window-5: [43.4, 29.3, 62.3, 53.1]
    rsfd-window-7: [42.9, 29.2, 61.5, 51.9]
    rsfd-window-9: [42.7, 29.1, 61.4, 51.6]
    lstm: [36.2, 25.9, 58.7, 41.5]
    lstm-aligner: [37.3, 27.6, 59.7, 46.7]
    lstm-suppressor: [37.5, 27.8, 59.7, 47.4]
    lstm-contrastive: [39.7, 28.1, 60.0, 48.5]
    vmsg: [40.7, 28.2, 60.8, 49.0]
    vmsg-mean: [40.0, 28.0, 60.7, 47.9]
    lstm-c3d: [40.4, 27.8, 60.6, 45.9]
    lstm-r34: [40.3, 27.8, 60.4, 46.1]
    lstm-r101: [40.5, 28.0, 60.6, 46.4]
  msvd:
    arb: [49.2, 35.3, 72.1, 91.4]
    arb-fad: [50.9, 35.5, 72.7, 94.1]
    arb-dss: [50.6, 35.5, 72.3, 93.1]
    rsfd: [51.2, 35.7, 72.9, 96.7]
    rsfd-window-3: [50.9, 35.3, 72.5, 94.1]
    rsfd-window-5: [51.2, 35.7, 72.9, 96.7]
    rsfd-window-7: [50.6, 35.4, 72.6, 93.8]
    rsfd-window-9: [50.7, 35.3, 72.4, 93.0]

# From the RSFD paper's Table 1.
others:
  msrvtt:
    RecNet (2018): [39.1, 26.6, 59.3, 42.7]
    MARN (2019): [40.4, 28.1, 60.7, 47.1]
    STG-KD (2020): [40.5, 28.3, 60.9, 47.1]
    ORG-TRL (2020): [43.6, 28.8, 62.1, 50.9]
    SBAT (2020): [42.9, 28.9, 61.5, 51.6]
    SGN (2021): [40.8, 28.3, 60.8, 49.5]
    TVRD (2022): [43.0, 28.7, 62.2, 51.8]
  msvd:
    RecNet (2018): [52.3, 34.1, 69.8, 80.3]
    MARN (2019): [48.6, 35.1, 71.9, 92.2]
    STG-KD (2020): [52.2, 36.9, 73.9, 93.0]
    ORG-TRL (2020): [54.3, 36.4, 73.9, 95.2]
    SBAT (2020): [53.1, 35.3, 72.3, 89.5]
    SGN (2021): [52.8, 35.5, 72.9, 94.3]
    TVRD (2022): [50.5, 34.5, 71.7, 84.3]
