name: HuggingFaceTB/SmolLM2-135M
