name: LiquidAI/LFM2.5-350M
