name: HuggingFaceTB/SmolLM3-3B
# Its template thinks by default, and few traces hold thoughts to train on.
thinking: false
