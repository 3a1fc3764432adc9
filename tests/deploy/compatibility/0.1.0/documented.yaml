model: HuggingFaceTB/SmolLM2-135M-Instruct
tensor-parallel-size: 2
served-model-name: [smol, default]
enable-prefix-caching: false
